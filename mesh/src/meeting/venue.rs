//! Where a job's store is.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::Range;

use shardwise_tensor::{Result, usage};
use socket2::{Domain, Socket, Type};

use crate::Launcher;

/// Where a port is picked from when none is given: below those that the system lends out.
const PORTS: Range<u16> = 20_000..30_000;

#[derive(Debug)]
pub(super) struct Venue {
    pub host: String,
    pub port: u16,
    /// Whether torchrun serves the store. Otherwise rank 0 does.
    pub is_torchruns: bool,
    /// Whether all ranks are on this host, so that nothing need listen beyond loopback.
    pub is_local: bool,
    /// What the job's processes know, and others do not.
    pub secret: String,
}

impl Venue {
    pub fn new(launcher: &Launcher, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let is_torchruns = variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it == "True");
        let all_here = launcher.local_size() == launcher.size();
        let host = match variable("MASTER_ADDR") {
            _ if all_here && !is_torchruns => Some(Ipv4Addr::LOCALHOST.to_string()),
            Some(host) => Some(host.trim_matches(['[', ']']).into()),
            None => variable("SLURM_STEP_NODELIST").map(|list| first_host(&list)),
        };
        let host = host.ok_or_else(|| {
            usage!("ranks on several hosts need MASTER_ADDR, the name or address of rank 0's host")
        })?;
        let port = match variable("MASTER_PORT") {
            Some(text) => (text.parse().ok().filter(|&port| port > 0))
                .ok_or_else(|| usage!("MASTER_PORT is {text:?}, not a port from 1 to 65535"))?,
            None => {
                let mut hasher = DefaultHasher::new();
                launcher.job().hash(&mut hasher);
                PORTS.start + (hasher.finish() % PORTS.len() as u64) as u16
            }
        };
        let is_loopback =
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let token = variable("SHARDWISE_TOKEN").unwrap_or_default();
        let secret = format!("{} {} {token}", launcher.size(), launcher.job());
        Ok(Self { host, port, is_torchruns, is_local: all_here || is_loopback, secret })
    }

    /// Listens on `port` where the other ranks can reach it: on loopback alone if that is enough.
    pub fn listen(&self, port: u16) -> io::Result<TcpListener> {
        let listen = |ip: IpAddr| {
            let address = SocketAddr::new(ip, port);
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            if ip == Ipv6Addr::UNSPECIFIED {
                socket.set_only_v6(false)?;
            }
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            // All ranks may call at once.
            socket.listen(i32::MAX).map(|()| socket.into())
        };
        if self.is_local {
            let named = self.host.parse().ok().filter(IpAddr::is_loopback);
            return listen(named.unwrap_or(Ipv4Addr::LOCALHOST.into()));
        }
        // A host's own name often stands for a loopback address, so it is no guide.
        listen(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into()))
    }
}

/// The first of Slurm's `gpu[07-09,12],spare1`.
fn first_host(mut list: &str) -> String {
    let mut host = String::new();
    while let Some((text, rest)) = list.split_once('[').filter(|(text, _)| !text.contains(',')) {
        let (numbers, rest) = rest.split_once(']').unwrap_or((rest, ""));
        host.extend([text].into_iter().chain(numbers.split([',', '-']).next()));
        list = rest;
    }
    host.extend(list.split(',').next());
    host
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launcher::tests::{detect, lookup};

    fn venue(environment: &str) -> Result<Venue> {
        Venue::new(&detect(environment)?.unwrap(), &|name| lookup(environment, name))
    }

    #[test]
    fn ranks_on_one_host_listen_on_loopback_whatever_the_address() {
        let venue = venue("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node7").unwrap();
        assert_eq!(venue.host, "127.0.0.1");
        assert!(venue.listen(0).unwrap().local_addr().unwrap().ip().is_loopback());
    }

    #[test]
    fn slurm_jobs_meet_on_their_first_node_at_a_port_of_their_own() {
        let step = |job, nodes| {
            let step = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4";
            venue(&format!("{step} SLURM_JOB_ID={job} SLURM_STEP_NODELIST={nodes}")).unwrap()
        };
        for (nodes, first) in [
            ("gpu[07-09,12],spare1", "gpu07"),
            ("a,b[1-2]", "a"),
            ("r[2,4]n[10-11].lan", "r2n10.lan"),
        ] {
            assert_eq!(step(1, nodes).host, first);
        }
        assert_eq!(step(1, "a").port, step(1, "a").port);
        assert_ne!(step(1, "a").port, step(2, "a").port);
    }

    #[test]
    fn a_missing_address_or_a_bad_port_is_named() {
        let error = |more| venue(&format!("RANK=0 WORLD_SIZE=2 {more}")).unwrap_err().to_string();
        assert!(error("").contains("need MASTER_ADDR"));
        assert!(error("MASTER_ADDR=a MASTER_PORT=70000").contains("MASTER_PORT is \"70000\""));
    }
}
