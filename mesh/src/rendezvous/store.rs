//! Torchrun's store, in which rank 0 leaves the number of its port.
//!
//! The store is open to anybody, and keeps its keys when the workers restart. So rank 0 draws a new
//! epoch from a counter there, and writes one signed key under it. The others follow the counter
//! until the port that it leads to lets them in. Nothing else passes through the store.
//!
//! A request is an opcode and its fields, as PyTorch's `TCPStore` reads them. Integers are in the
//! host's byte order, and a blob is its length in eight bytes, then its bytes.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use super::connection::invalid;
use super::key::{ADVICE, Key};

const MAGIC: u32 = 0x3C85_F7CE;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;

/// The answer to `CHECK` when the key is set.
const READY: u8 = 0;

/// The longest value that is read. Ours is a port and a tag.
const MAX_VALUE: u64 = 1024;

pub(super) struct Store {
    stream: TcpStream,
    /// The name of the counter. An epoch's key is this and its number.
    counter: String,
    key: Key,
}

impl Store {
    /// Connects. No step takes longer than `patience`.
    pub fn connect(
        address: impl ToSocketAddrs,
        job: &str,
        key: &Key,
        patience: Duration,
    ) -> io::Result<Self> {
        let mut stream = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in address.to_socket_addrs()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, patience));
        }
        let mut stream = stream?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())?;
        Ok(Self { stream, counter: format!("/shardwise/{job}/epoch"), key: key.clone() })
    }

    /// Begins an epoch in which rank 0 listens at `port`.
    pub fn announce(&mut self, port: u16) -> io::Result<()> {
        let (name, port) = (self.epoch(1)?, port.to_le_bytes());
        let value = [&port[..], &self.key.sign(&[b"port", name.as_bytes(), &port])].concat();
        self.stream.write_all(&[vec![SET], blob(name.as_bytes()), blob(&value)].concat())
    }

    /// The port of the latest epoch, if it has one yet. One that was not signed with the key is
    /// [`io::ErrorKind::PermissionDenied`].
    pub fn port(&mut self) -> io::Result<Option<u16>> {
        let name = self.epoch(0)?;
        let check = [&[CHECK][..], &1u64.to_ne_bytes(), &blob(name.as_bytes())].concat();
        if self.ask(&check)? != [READY] {
            return Ok(None);
        }
        let length = u64::from_ne_bytes(self.ask(&[vec![GET], blob(name.as_bytes())].concat())?);
        if length > MAX_VALUE {
            return Err(invalid(format!("{name} holds {length} bytes")));
        }
        let mut value = vec![0; length as usize];
        self.stream.read_exact(&mut value)?;
        match value.split_first_chunk() {
            Some((port, tag)) if self.key.verifies(&[b"port", name.as_bytes(), port], tag) => {
                Ok(Some(u16::from_le_bytes(*port)))
            }
            _ => Err(io::Error::new(io::ErrorKind::PermissionDenied, ADVICE)),
        }
    }

    /// Adds `step` to the counter, and gives the key of the epoch that it then stands at.
    fn epoch(&mut self, step: i64) -> io::Result<String> {
        let add = [&[ADD][..], &blob(self.counter.as_bytes()), &step.to_ne_bytes()].concat();
        let epoch = i64::from_ne_bytes(self.ask(&add)?);
        Ok(format!("{}/{epoch}", self.counter))
    }

    fn ask<const N: usize>(&mut self, request: &[u8]) -> io::Result<[u8; N]> {
        let mut answer = [0; N];
        self.stream.write_all(request)?;
        self.stream.read_exact(&mut answer).map(|()| answer)
    }
}

fn blob(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}
