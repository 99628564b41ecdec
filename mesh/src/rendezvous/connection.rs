//! Messages between two processes that have the same key, over a socket that never blocks.
//!
//! Each end begins with a random number. The two numbers, the job's key and the port that was called
//! give a key for this connection alone, and each message is then its length, its bytes, and a tag
//! over them and their place. So nothing can be forged, replayed, or relayed from another port.
//!
//! The caller's first message is empty and proves that it has the key. The listener answers in kind,
//! or refuses with a tag of zeros. Neither says anything else until it has the other's proof.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::key::{ADVICE, Key, Tag, random};

/// What comes before the random number. Its last character is the version of the protocol.
const MAGIC: &[u8] = b"shardwise 2";

const TAG: usize = size_of::<Tag>();
const MAX_MESSAGE: usize = 64 << 20;

/// After this much silence the system checks that the other host is still there.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// How many callers may be proving themselves at once, and how long each may keep others waiting.
const MAX_CALLERS: usize = 64;
pub(super) const CALLER_PATIENCE: Duration = Duration::from_secs(1);

/// How long a port is given to refuse a call.
const PROBE: Duration = Duration::from_millis(250);

pub(super) struct Connection {
    pub stream: TcpStream,
    is_caller: bool,
    /// The listener's port.
    port: u16,
    nonce: Tag,
    /// The job's until the other end's number has come, and then this connection's.
    key: Key,
    handshake: Handshake,
    sent: u64,
    received: u64,
    /// Messages that wait for the other end's proof.
    pub held: Vec<Vec<u8>>,
    inbox: Vec<u8>,
    outbox: VecDeque<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Handshake {
    Greeting,
    Proving,
    Trusted,
}

impl Connection {
    /// Calls `address`. Whether anybody is there shows when the connection is used.
    pub fn call(address: SocketAddr, key: &Key) -> io::Result<Self> {
        Self::new(TcpStream::connect(address)?, true, address.port(), key)
    }

    fn new(stream: TcpStream, is_caller: bool, port: u16, key: &Key) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let keepalive = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 6);
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        let (nonce, key, handshake) = (random()?, key.clone(), Handshake::Greeting);
        let (outbox, (sent, received, held, inbox)) =
            ([MAGIC, &nonce].concat().into(), Default::default());
        Ok(Self {
            stream,
            is_caller,
            port,
            nonce,
            key,
            handshake,
            sent,
            received,
            held,
            inbox,
            outbox,
        })
    }

    pub fn is_trusted(&self) -> bool {
        self.handshake == Handshake::Trusted
    }

    /// Queues a message for [`flush`](Self::flush).
    pub fn send(&mut self, message: &[u8]) {
        if self.is_trusted() { self.seal(message) } else { self.held.push(message.into()) }
    }

    /// Writes what the socket will take, and says whether that was everything.
    pub fn flush(&mut self) -> io::Result<bool> {
        while !self.outbox.is_empty() {
            let Some(written) = at_once(|| self.stream.write(self.outbox.as_slices().0))? else {
                return Ok(false);
            };
            self.outbox.drain(..written);
        }
        Ok(self.held.is_empty())
    }

    /// The next message, if all of it has come. It may leave something to [`flush`](Self::flush).
    /// An end that has another key is [`io::ErrorKind::PermissionDenied`].
    pub fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut buffer = [0; 4096];
        loop {
            if self.handshake == Handshake::Greeting {
                self.read_greeting()?;
            }
            while self.handshake != Handshake::Greeting
                && let Some(message) = self.unseal()?
            {
                if self.is_trusted() {
                    return Ok(Some(message));
                }
                self.handshake = Handshake::Trusted;
                let proof = (!self.is_caller).then(Vec::new);
                proof.into_iter().chain(std::mem::take(&mut self.held)).for_each(|m| self.seal(&m));
            }
            match at_once(|| self.stream.read(&mut buffer))? {
                None => return Ok(None),
                Some(0) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up")),
                Some(read) => self.inbox.extend(&buffer[..read]),
            }
        }
    }

    fn read_greeting(&mut self) -> io::Result<()> {
        if !self.inbox.iter().zip(MAGIC).all(|(theirs, ours)| theirs == ours) {
            return Err(invalid("it is not this version of Shardwise"));
        }
        let Some(theirs) = self.inbox.get(MAGIC.len()..MAGIC.len() + TAG) else { return Ok(()) };
        // While nobody listens on a local port, the system may lend that very port to its caller.
        if theirs == self.nonce {
            SockRef::from(&self.stream).set_linger(Some(Duration::ZERO))?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let [caller, listener] =
            if self.is_caller { [&self.nonce, theirs] } else { [theirs, &self.nonce] };
        self.key = self.key.derive(&[b"connection", caller, listener, &self.port.to_le_bytes()]);
        self.inbox.drain(..MAGIC.len() + TAG);
        self.handshake = Handshake::Proving;
        if self.is_caller {
            self.seal(&[]);
        }
        Ok(())
    }

    fn seal(&mut self, message: &[u8]) {
        let tag = self.key.sign(&[&[self.is_caller.into()], &self.sent.to_le_bytes(), message]);
        self.sent += 1;
        self.outbox.extend((message.len() as u32).to_le_bytes());
        self.outbox.extend(message);
        self.outbox.extend(tag);
    }

    fn unseal(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some((length, rest)) = self.inbox.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        let limit = if self.is_trusted() { MAX_MESSAGE } else { 0 };
        if length > limit {
            return Err(invalid(format!("it sent {length} bytes; the limit is {limit}")));
        }
        let Some(tag) = rest.get(length..length + TAG) else { return Ok(None) };
        let (message, place) = (rest[..length].to_vec(), self.received.to_le_bytes());
        if !self.key.verifies(&[&[(!self.is_caller).into()], &place, &message], tag) {
            if !self.is_caller && !self.is_trusted() {
                self.outbox.extend([0; 4 + TAG]);
                self.flush()?;
            }
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, ADVICE));
        }
        self.received += 1;
        self.inbox.drain(..4 + length + TAG);
        Ok(Some(message))
    }
}

/// A port, and the callers that have yet to say something under the key.
pub(super) struct Listener {
    pub socket: TcpListener,
    pub address: SocketAddr,
    key: Key,
    callers: VecDeque<(Connection, Instant)>,
    /// How many callers had another key.
    pub refused: usize,
}

impl Listener {
    /// Listens at `address`. The unspecified IPv6 address takes IPv4 callers too.
    pub fn bind(address: SocketAddr, key: &Key) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.ip() == IpAddr::from(Ipv6Addr::UNSPECIFIED) {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        // All ranks may call at once.
        socket.listen(i32::MAX)?;
        let socket = TcpListener::from_std(socket.into());
        let (address, callers) = (socket.local_addr()?, VecDeque::new());
        Ok(Self { socket, address, key: key.clone(), callers, refused: 0 })
    }

    pub fn callers(&self) -> usize {
        self.callers.len()
    }

    /// The callers that have proved themselves, each with its first message. `watch` gets each new
    /// socket. Whatever the others do, they are only hung up on.
    pub fn accept(
        &mut self,
        mut watch: impl FnMut(&mut TcpStream) -> io::Result<()>,
    ) -> io::Result<Vec<(Connection, Vec<u8>)>> {
        if self.callers.len() == MAX_CALLERS {
            self.callers.retain(|(_, since)| since.elapsed() < CALLER_PATIENCE);
        }
        while self.callers.len() < MAX_CALLERS {
            match at_once(|| self.socket.accept()) {
                Ok(None) => break,
                Ok(Some((mut stream, _))) => {
                    watch(&mut stream)?;
                    let caller = Connection::new(stream, false, self.address.port(), &self.key);
                    self.callers.extend(caller.map(|caller| (caller, Instant::now())));
                }
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(cause) => return Err(cause),
            }
        }
        let mut admitted = Vec::new();
        for (mut caller, since) in std::mem::take(&mut self.callers) {
            match caller.receive().and_then(|first| caller.flush().map(|_| first)) {
                Ok(None) => self.callers.push_back((caller, since)),
                Ok(Some(first)) => admitted.push((caller, first)),
                Err(cause) => {
                    tracing::debug!("hung up on a caller: {cause}");
                    self.refused += usize::from(cause.kind() == io::ErrorKind::PermissionDenied);
                }
            }
        }
        Ok(admitted)
    }
}

/// Whether it is certain that nobody listens at `address`. A frozen process still does.
pub(super) fn is_closed(address: SocketAddr) -> bool {
    match std::net::TcpStream::connect_timeout(&address, PROBE) {
        // The system may lend a free port to its own caller.
        Ok(stream) => stream.local_addr().is_ok_and(|own| own == address),
        Err(cause) => cause.kind() == io::ErrorKind::ConnectionRefused,
    }
}

/// The result of `call`, or `None` if it would have to wait.
fn at_once<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<Option<T>> {
    loop {
        match call() {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => return result.map(Some),
        }
    }
}

pub(super) fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A caller and a listener's end that trust each other.
    fn pair() -> io::Result<[Connection; 2]> {
        let key = Key::new(b"key");
        let mut listener = Listener::bind(([127, 0, 0, 1], 0).into(), &key)?;
        let mut caller = Connection::call(listener.address, &key)?;
        caller.send(b"hello");
        loop {
            caller.receive().and_then(|_| caller.flush())?;
            if let Some((answerer, first)) = listener.accept(|_| Ok(()))?.pop() {
                assert_eq!(first, b"hello");
                return Ok([caller, answerer]);
            }
        }
    }

    fn next([sender, receiver]: &mut [Connection; 2]) -> io::Result<Vec<u8>> {
        loop {
            sender.flush()?;
            if let Some(message) = receiver.receive()? {
                return Ok(message);
            }
        }
    }

    #[test]
    fn messages_arrive_whole_and_in_order_until_one_is_past_the_limit() -> io::Result<()> {
        let (mut ends, mut rng) = (pair()?, fastrand::Rng::with_seed(3));
        let message = |length| Vec::from_iter((0..length).map(|at| (at ^ length) as u8));
        let lengths = Vec::from_iter((0..60).map(|at| rng.usize(..=(1 << 17) >> (at % 20))));
        lengths.iter().for_each(|&length| ends[0].send(&message(length)));
        ends[0].outbox.extend((MAX_MESSAGE as u32 + 1).to_le_bytes());
        for length in lengths {
            assert_eq!(next(&mut ends)?, message(length));
        }
        assert_eq!(next(&mut ends).unwrap_err().kind(), io::ErrorKind::InvalidData);
        Ok(())
    }

    #[test]
    fn a_message_that_is_changed_or_repeated_is_refused() -> io::Result<()> {
        for at in 4..4 + 5 + TAG {
            let mut ends = pair()?;
            ends[0].send(b"first");
            ends[0].outbox[at] ^= 1;
            assert_eq!(next(&mut ends).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
        }
        let mut ends = pair()?;
        ends[0].send(b"once");
        let again = ends[0].outbox.clone();
        ends[0].outbox.extend(again);
        assert_eq!(next(&mut ends)?, b"once");
        assert_eq!(next(&mut ends).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
        Ok(())
    }
}
