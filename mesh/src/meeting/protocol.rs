//! The requests of a key-value store, in the bytes that PyTorch's `TCPStore` reads.
//!
//! A request is an opcode and its fields. Integers are in the host's byte order, and a blob is its
//! length in eight bytes, then its bytes. `Hello` is ours alone.

use std::io::{self, Read};

/// The longest key, value or secret. It holds the key of a group of ten thousand ranks.
pub(super) const MAX_BLOB: usize = 64 << 10;

const MAGIC: u32 = 0x3C85_F7CE;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const HELLO: u8 = 255;

/// The one-byte answers to `Check` and `Hello`.
pub(super) const YES: u8 = 0;
pub(super) const NO: u8 = 1;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Request {
    /// Opens a connection. It has no answer.
    Validate,
    /// Proves that the client belongs to the job.
    Hello(Vec<u8>),
    /// It has no answer.
    Set(Vec<u8>, Vec<u8>),
    /// Asks whether a key is set.
    Check(Vec<u8>),
    /// Asks for the value of a key that is set, as a blob.
    Get(Vec<u8>),
}

impl Request {
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Validate => [&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat(),
            Self::Hello(secret) => [vec![HELLO], blob(secret)].concat(),
            Self::Set(key, value) => [vec![SET], blob(key), blob(value)].concat(),
            Self::Check(key) => [&[CHECK][..], &1u64.to_ne_bytes(), &blob(key)].concat(),
            Self::Get(key) => [vec![GET], blob(key)].concat(),
        }
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let [opcode] = read_array(from)?;
        Ok(match opcode {
            VALIDATE if read_array(from)? == MAGIC.to_ne_bytes() => Self::Validate,
            HELLO => Self::Hello(read_blob(from)?),
            SET => Self::Set(read_blob(from)?, read_blob(from)?),
            CHECK if read_array(from)? == 1u64.to_ne_bytes() => Self::Check(read_blob(from)?),
            GET => Self::Get(read_blob(from)?),
            _ => return Err(invalid(format!("a request with opcode {opcode} is malformed"))),
        })
    }
}

pub(super) fn blob(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

pub(super) fn read_blob(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let length = u64::from_ne_bytes(read_array(from)?);
    if length > MAX_BLOB as u64 {
        return Err(invalid(format!("a field has {length} bytes, and the limit is {MAX_BLOB}")));
    }
    let mut bytes = vec![0; length as usize];
    from.read_exact(&mut bytes).map(|()| bytes)
}

pub(super) fn read_array<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

pub(super) fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn any_request(rng: &mut fastrand::Rng) -> Request {
        let (kind, mut bytes) = (rng.u8(..5), || (0..rng.u8(..4)).map(|_| rng.u8(..2)).collect());
        match kind {
            0 => Request::Validate,
            1 => Request::Hello(bytes()),
            2 => Request::Set(bytes(), bytes()),
            3 => Request::Check(bytes()),
            _ => Request::Get(bytes()),
        }
    }

    /// Changes, adds or removes a few bytes.
    pub fn damage(bytes: &mut Vec<u8>, rng: &mut fastrand::Rng) {
        for _ in 0..rng.u8(..3) {
            let at = rng.usize(..=bytes.len());
            match rng.u8(..3) {
                0 if at < bytes.len() => bytes[at] = rng.u8(..),
                1 => bytes.insert(at, rng.u8(..)),
                _ => bytes.truncate(at),
            }
        }
    }

    #[test]
    fn any_bytes_are_refused_or_are_exactly_the_request_that_is_read() {
        let (mut rng, mut refused) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let request = any_request(&mut rng);
            let mut bytes = request.to_bytes();
            assert_eq!(Request::read(&mut &bytes[..]).unwrap(), request);
            damage(&mut bytes, &mut rng);
            let mut rest = &bytes[..];
            match Request::read(&mut rest) {
                Ok(read) => assert_eq!([&read.to_bytes(), rest].concat(), bytes),
                Err(_) => refused += 1,
            }
        }
        assert!((5_000..15_000).contains(&refused), "{refused}");
    }

    #[test]
    fn a_field_past_the_limit_is_refused_before_it_is_read() {
        let request = |length| Request::Get(vec![7; length]).to_bytes();
        assert!(Request::read(&mut &request(MAX_BLOB)[..]).is_ok());
        let error = Request::read(&mut &request(MAX_BLOB + 1)[..9]).unwrap_err();
        assert!(error.to_string().contains("the limit is 65536"), "{error}");
    }
}
