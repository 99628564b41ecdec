//! The store that rank 0 serves when the launcher has none.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use subtle::ConstantTimeEq;

use super::protocol::{NO, Request, YES, blob, invalid};
use crate::lock;

/// The most that keys and values may take together, each entry counted with its overhead.
const MAX_BYTES: usize = 256 << 20;
const ENTRY_BYTES: usize = 64;

/// How many connections there may be beyond two for each rank.
const SPARE_CONNECTIONS: usize = 64;

/// How long a client may take to say who it is.
const GREETING: Duration = Duration::from_secs(30);

struct Server {
    secret: Vec<u8>,
    table: Mutex<Table>,
}

struct Table {
    values: HashMap<Vec<u8>, Vec<u8>>,
    room: usize,
}

/// Serves the `ranks` clients that know `secret`, until the process ends.
pub(super) fn serve(listener: TcpListener, secret: &str, ranks: usize) -> io::Result<()> {
    let server = Arc::new(Server::new(secret, MAX_BYTES));
    let spawn = || thread::Builder::new().name("store".into()).stack_size(256 << 10);
    let accept = move || {
        for client in listener.incoming() {
            let (Ok(client), true) =
                (client, Arc::strong_count(&server) <= 2 * ranks + SPARE_CONNECTIONS)
            else {
                thread::sleep(Duration::from_millis(10));
                continue;
            };
            let server = server.clone();
            let talk = move || server.talk(&client).inspect_err(|e| tracing::debug!("store: {e}"));
            if let Err(error) = spawn().spawn(talk) {
                tracing::warn!("the store could not take a client: {error}");
            }
        }
    };
    spawn().spawn(accept).map(drop)
}

impl Server {
    fn new(secret: &str, room: usize) -> Self {
        Self { secret: secret.into(), table: Mutex::new(Table { values: HashMap::new(), room }) }
    }

    fn talk(&self, mut client: &TcpStream) -> io::Result<()> {
        let mut requests = BufReader::new(client);
        client.set_nodelay(true)?;
        client.set_read_timeout(Some(GREETING))?;
        self.admit(&mut requests, &mut client)?;
        client.set_read_timeout(None)?;
        loop {
            client.write_all(&self.answer(Request::read(&mut requests)?)?)?;
        }
    }

    fn admit(&self, requests: &mut impl Read, answers: &mut impl Write) -> io::Result<()> {
        let known = Request::read(requests)? == Request::Validate
            && matches!(Request::read(requests)?, Request::Hello(s) if s.ct_eq(&self.secret).into());
        answers.write_all(&[if known { YES } else { NO }])?;
        if known { Ok(()) } else { Err(invalid("a client does not belong to this job")) }
    }

    fn answer(&self, request: Request) -> io::Result<Vec<u8>> {
        let Table { values, room } = &mut *lock(&self.table);
        match request {
            Request::Set(key, value) => {
                let left = room.checked_sub(key.len() + value.len() + ENTRY_BYTES);
                *room = left.ok_or_else(|| invalid("the store is full"))?;
                values.insert(key, value);
                Ok(Vec::new())
            }
            Request::Check(key) => Ok(vec![if values.contains_key(&key) { YES } else { NO }]),
            Request::Get(key) => Ok(blob(values.get(&key).map_or(&[], Vec::as_slice))),
            Request::Validate | Request::Hello(_) => Err(invalid("a client said hello twice")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::protocol::tests::{any_request, damage};
    use super::*;

    #[test]
    fn only_an_intact_greeting_with_the_secret_is_admitted() {
        let (server, mut rng) = (Server::new("secret", 0), fastrand::Rng::with_seed(2));
        let greeting = [Request::Validate, Request::Hello(b"secret".into())].map(|r| r.to_bytes());
        for _ in 0..5_000 {
            let mut bytes = greeting.clone().map(|part| match rng.u8(..8) {
                0 => any_request(&mut rng).to_bytes(),
                _ => part,
            });
            damage(&mut bytes[rng.usize(..2)], &mut rng);
            let bytes = bytes.concat();
            let admitted = server.admit(&mut &bytes[..], &mut io::sink()).is_ok();
            assert_eq!(admitted, bytes.starts_with(&greeting.concat()), "{bytes:?}");
        }
    }

    #[test]
    fn a_full_store_refuses_more_and_keeps_what_it_has() {
        let server = Server::new("", ENTRY_BYTES + 10);
        server.answer(Request::Set(b"a".into(), b"first".into())).unwrap();
        assert!(server.answer(Request::Set(b"a".into(), b"second".into())).is_err());
        assert_eq!(server.answer(Request::Get(b"a".into())).unwrap(), blob(b"first"));
        assert_eq!(server.answer(Request::Check(b"b".into())).unwrap(), [NO]);
    }
}
