//! The client of torchrun's store, and of ours.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use shardwise_tensor::{Error, ErrorKind, Result, ensure};

use super::protocol::{MAX_BLOB, Request, YES, read_array, read_blob};
use super::venue::Venue;
use super::{DIAL, RETRY};
use crate::board::Board;

/// How long a read blocks before the deadline and an abort are looked at.
const PATIENCE: Duration = Duration::from_millis(20);

/// A connection on which every wait is under the board's deadline.
pub(crate) struct Store {
    board: Arc<Board>,
    stream: TcpStream,
    /// `the store at host:port`
    name: String,
    /// Keeps this launch's keys from those of other programs, attempts and launches.
    prefix: String,
}

impl Store {
    /// Connects, waiting for the store to be there.
    pub(super) fn connect(venue: &Venue, prefix: String, board: &Arc<Board>) -> Result<Self> {
        let name = format!("the store at {}:{}", venue.host, venue.port);
        let obstacle = RefCell::new(String::new());
        let owner = if venue.is_torchruns { "torchrun" } else { "rank 0" };
        let what = fmt::from_fn(|f| write!(f, "{owner} to serve {name} ({})", obstacle.borrow()));
        let stream = board.poll_until(what, &[], || {
            let failed = |cause: &io::Error| {
                obstacle.replace(cause.to_string());
                thread::sleep(RETRY);
            };
            Ok(dial(venue).inspect_err(failed).ok())
        })?;
        let mut store = Self { board: board.clone(), stream, name, prefix };
        store.tell(&Request::Validate)?;
        if !venue.is_torchruns
            && store.ask(&Request::Hello(venue.secret.clone().into()), read_array)? != [YES]
        {
            let message = format!(
                "{} refused this rank: it belongs to another job, or SHARDWISE_TOKEN differs",
                store.name
            );
            return Err(Error::new(ErrorKind::Store, message));
        }
        Ok(store)
    }

    pub(crate) fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.tell(&Request::Set(self.key(key)?, value.into()))
    }

    /// The value of `key`, if it has been set.
    pub(crate) fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        let key = self.key(key)?;
        let is_set = self.ask(&Request::Check(key.clone()), read_array)? == [YES];
        is_set.then(|| self.ask(&Request::Get(key), read_blob)).transpose()
    }

    /// This host's address on the way to the store, and the store's.
    pub(super) fn addresses(&self) -> io::Result<[IpAddr; 2]> {
        Ok([self.stream.local_addr()?.ip(), self.stream.peer_addr()?.ip()]
            .map(|ip| ip.to_canonical()))
    }

    fn key(&self, key: &str) -> Result<Vec<u8>> {
        let key = format!("{}/{key}", self.prefix);
        ensure!(key.len() <= MAX_BLOB, "a key of {} bytes is too long for the store", key.len());
        Ok(key.into())
    }

    fn tell(&mut self, request: &Request) -> Result<()> {
        self.stream.write_all(&request.to_bytes()).map_err(|cause| self.broken(cause))
    }

    fn ask<T>(&mut self, request: &Request, read: fn(&mut Self) -> io::Result<T>) -> Result<T> {
        self.tell(request)?;
        read(self).map_err(|cause| cause.downcast().unwrap_or_else(|cause| self.broken(cause)))
    }

    fn broken(&self, cause: io::Error) -> Error {
        let (kind, what) = match cause.kind() {
            io::ErrorKind::InvalidData => (ErrorKind::Store, "could not understand"),
            _ => (ErrorKind::Network, "lost the connection to"),
        };
        Error::new(kind, format!("{what} {}: {cause}", self.name))
    }
}

impl Read for Store {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        let Self { board, stream, name, .. } = self;
        let read = board.poll_until(format_args!("an answer from {name}"), &[], || {
            Ok(match stream.read(buffer) {
                Err(cause) if matches!(cause.kind(), WouldBlock | Interrupted) => None,
                read => Some(read),
            })
        });
        read.map_err(io::Error::other)?
    }
}

/// The name is looked up each time, since a host may get its name only once it is up.
fn dial(venue: &Venue) -> io::Result<TcpStream> {
    let mut stream = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in (&*venue.host, venue.port).to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&address, DIAL));
    }
    let stream = stream?;
    // While nobody listens on a local port, the system may lend that very port to its caller.
    if stream.local_addr()? == stream.peer_addr()? {
        socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::super::server::serve;
    use super::*;

    fn listen() -> (TcpListener, u16) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        (listener, port)
    }

    fn connect(port: u16, secret: &str, prefix: &str, milliseconds: u64) -> Result<Store> {
        let (host, secret) = ("127.0.0.1".into(), secret.into());
        let venue = Venue { host, port, is_torchruns: false, is_local: true, secret };
        Store::connect(&venue, prefix.into(), &Board::new(2, Duration::from_millis(milliseconds)))
    }

    #[test]
    fn clients_share_the_keys_of_their_own_launch() -> Result<()> {
        let (listener, port) = listen();
        serve(listener, "token", 3).unwrap();
        let client = |prefix| connect(port, "token", prefix, 60_000);
        let (mut writer, mut reader, mut stranger) = (client("1")?, client("1")?, client("2")?);
        assert_eq!(reader.get("id")?, None);
        writer.set("id", &[7; 128])?;
        assert_eq!(writer.get("id")?, Some(vec![7; 128]));
        assert_eq!((reader.get("id")?, stranger.get("id")?), (Some(vec![7; 128]), None));

        let refusal = connect(port, "another", "1", 60_000).err().unwrap();
        assert!(refusal.kind() == ErrorKind::Store && refusal.message().contains("TOKEN"));
        Ok(())
    }

    #[test]
    fn a_store_that_never_answers_is_given_up_at_the_deadline() {
        let (_listener, port) = listen();
        let error = connect(port, "", "", 50).err().unwrap();
        assert!(error.kind() == ErrorKind::Timeout && error.message().contains("an answer from"));
    }
}
