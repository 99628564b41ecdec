//! Where rank 0 is, which is what `MASTER_ADDR` and `MASTER_PORT` say.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::ops::Range;

use shardwise_tensor::{Result, usage};

use super::connection::Listener;
use super::key::Key;
use crate::launcher::Launcher;
use crate::members::fingerprint;

/// Where a port is picked from when none is given: below those that the system lends out.
const PORTS: Range<u16> = 20_000..30_000;

#[derive(Debug)]
pub(super) struct Master {
    host: String,
    /// Rank 0's port, unless torchrun serves its store there.
    pub port: u16,
    /// The host of torchrun's store, which then says at which port rank 0 listens.
    pub store: Option<String>,
    /// Whether all ranks are on this host, so that nothing need listen beyond loopback.
    pub is_local: bool,
}

impl Master {
    pub fn new(launcher: &Launcher, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let named = match variable("MASTER_ADDR") {
            Some(host) => Some(host.trim().trim_matches(['[', ']']).to_owned()),
            None => variable("SLURM_STEP_NODELIST").map(|list| first_host(&list)),
        };
        let loopback =
            named.as_ref().and_then(|host| host.parse().ok()).filter(IpAddr::is_loopback);
        let is_local = launcher.local_size() == launcher.size()
            || loopback.is_some()
            || named.as_deref() == Some("localhost");
        let host = match &named {
            _ if is_local => loopback.unwrap_or(Ipv4Addr::LOCALHOST.into()).to_string(),
            Some(host) => host.clone(),
            None => {
                let what = "the name or address of rank 0's host";
                return Err(usage!("ranks on several hosts need MASTER_ADDR, {what}"));
            }
        };
        let port = match variable("MASTER_PORT") {
            Some(text) => (text.trim().parse().ok().filter(|&port| port > 0))
                .ok_or_else(|| usage!("MASTER_PORT is {text:?}, not a port from 1 to 65535"))?,
            None => PORTS.start + (fingerprint(launcher.job()) % PORTS.len() as u64) as u16,
        };
        let has_store = variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it == "True");
        let store = has_store.then(|| named.unwrap_or_else(|| host.clone()));
        Ok(Self { host, port, store, is_local })
    }

    /// `host:port`
    pub fn name(&self, port: u16) -> String {
        format!("{}:{port}", self.host)
    }

    /// The name is looked up each time, since a host may get its name only once it is up.
    pub fn addresses(&self, port: u16) -> io::Result<impl Iterator<Item = SocketAddr>> {
        (&*self.host, port).to_socket_addrs()
    }

    /// Whether the other ranks can reach this process at its address `ip`.
    pub fn leads_to_others(&self, ip: IpAddr) -> bool {
        !ip.is_unspecified() && (self.is_local || !ip.is_loopback())
    }

    /// Listens, as rank 0, where the others will call.
    ///
    /// A host's own name may stand for a loopback address there, or for a proxy's. Then only a
    /// caller can show which interface is meant, and all are listened on until the ranks have come.
    pub fn listen(&self, key: &Key) -> io::Result<Listener> {
        let port = if self.store.is_some() { 0 } else { self.port };
        let named = self.addresses(port).into_iter().flatten();
        for address in named.filter(|address| self.leads_to_others(address.ip())) {
            match Listener::bind(address, key) {
                Err(cause) if cause.kind() != io::ErrorKind::AddrInUse && !self.is_local => {}
                bound => return bound,
            }
        }
        (Listener::bind((Ipv6Addr::UNSPECIFIED, port).into(), key))
            .or_else(|_| Listener::bind((Ipv4Addr::UNSPECIFIED, port).into(), key))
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

    fn master(environment: &str) -> Result<Master> {
        Master::new(&detect(environment)?.unwrap(), &|name| lookup(environment, name))
    }

    #[test]
    fn ranks_on_one_host_listen_on_loopback_whatever_the_address() {
        let job = "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=True";
        let master = master(&format!("{job} MASTER_ADDR=node7")).unwrap();
        assert_eq!((&*master.host, master.store.as_deref()), ("127.0.0.1", Some("node7")));
        assert!(master.listen(&Key::new(b"")).unwrap().address.ip().is_loopback());
    }

    #[test]
    fn slurm_jobs_meet_on_their_first_node_at_a_port_of_their_own() {
        let step = |job, nodes| {
            let step = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4";
            master(&format!("{step} SLURM_JOB_ID={job} SLURM_STEP_NODELIST={nodes}")).unwrap()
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
        let error = |more| master(&format!("RANK=0 WORLD_SIZE=2 {more}")).unwrap_err().to_string();
        assert!(error("").contains("need MASTER_ADDR"));
        assert!(error("MASTER_ADDR=a MASTER_PORT=70000").contains("MASTER_PORT is \"70000\""));
    }
}
