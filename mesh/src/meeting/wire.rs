//! Messages over a socket that never blocks. Each is its length in four bytes, then its bytes.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::time::Duration;

use mio::net::TcpStream;
use socket2::{SockRef, TcpKeepalive};

use super::protocol::invalid;

/// After this much silence the system checks that the other host is still there.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(super) struct Wire {
    pub stream: TcpStream,
    inbox: Vec<u8>,
    outbox: VecDeque<u8>,
}

impl Wire {
    pub fn new(stream: std::net::TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let keepalive = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 6);
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        Ok(Self { stream: TcpStream::from_std(stream), inbox: Vec::new(), outbox: VecDeque::new() })
    }

    /// Queues a message for [`flush`](Self::flush).
    pub fn push(&mut self, message: &[u8]) {
        self.outbox.extend((message.len() as u32).to_le_bytes());
        self.outbox.extend(message);
    }

    /// Writes what the socket will take, and says whether that was everything.
    pub fn flush(&mut self) -> io::Result<bool> {
        while !self.outbox.is_empty() {
            let Some(written) = at_once(|| self.stream.write(self.outbox.as_slices().0))? else {
                return Ok(false);
            };
            self.outbox.drain(..written);
        }
        Ok(true)
    }

    /// The next message, if all of it has come. One longer than `limit` is an error.
    pub fn receive(&mut self, limit: usize) -> io::Result<Option<Vec<u8>>> {
        let mut buffer = [0; 4096];
        loop {
            if let Some((length, rest)) = self.inbox.split_first_chunk() {
                let length = u32::from_le_bytes(*length) as usize;
                if length > limit {
                    return Err(invalid(format!("it sent {length} bytes; the limit is {limit}")));
                }
                if length <= rest.len() {
                    return Ok(Some(self.inbox.drain(..4 + length).skip(4).collect()));
                }
            }
            match at_once(|| self.stream.read(&mut buffer))? {
                None => return Ok(None),
                Some(0) => return Err(io::Error::other("its process ended")),
                Some(read) => self.inbox.extend(&buffer[..read]),
            }
        }
    }
}

/// The result of `call`, or `None` if it would have to wait.
pub(super) fn at_once<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<Option<T>> {
    loop {
        match call() {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => return result.map(Some),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn messages_arrive_whole_and_in_order_until_one_is_past_the_limit() -> io::Result<()> {
        const LIMIT: usize = 1 << 17;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mut sender = Wire::new(TcpStream::connect(listener.local_addr()?)?)?;
        let (mut receiver, mut rng) =
            (Wire::new(listener.accept()?.0)?, fastrand::Rng::with_seed(3));
        let message = |length| Vec::from_iter((0..length).map(|at| (at ^ length) as u8));
        let lengths = Vec::from_iter((0..60).map(|at| rng.usize(..=LIMIT >> (at % 20))));
        lengths.iter().chain(&[LIMIT + 1]).for_each(|&length| sender.push(&message(length)));

        let mut next = || loop {
            sender.flush()?;
            if let Some(message) = receiver.receive(LIMIT)? {
                return io::Result::Ok(message);
            }
        };
        for length in lengths {
            assert_eq!(next()?, message(length));
        }
        assert_eq!(next().unwrap_err().kind(), io::ErrorKind::InvalidData);
        Ok(())
    }
}
