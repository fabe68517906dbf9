//! Links whose control connections go through a relay, which holds them up or breaks them.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::Duration,
};

use matchwire::{Endpoint, ErrorKind, Match, Op};
use rustix::net::sockopt::set_socket_linger;

use crate::harness::{processes::eventually, *};

on! { [fabric]
    a_buffer_that_is_used_again_after_a_cut_is_not_received: on_loopback(),
    frames_that_overtake_the_opening_of_their_link_wait_for_it: on_loopback(),
    frames_of_an_abandoned_link_are_not_received: on_loopback(),
    a_link_outlives_the_reset_of_its_control_connection: on_loopback().set("keepalive", "1s"),
}

fn on_loopback() -> Job {
    Job::of(1).set("provider", "fabric:tcp").set("interface", "lo")
}

/// What one read has taken from one end. Until a link is open, the two ends take turns with a packet each.
#[derive(Clone, Copy, PartialEq)]
pub struct Chunk {
    /// A dial's first connection only looks the server up.
    pub connection: usize,
    pub is_from_caller: bool,
    pub number: usize,
}

/// The caller's word that it has opened the first link, which follows its hello and its offer.
const CONFIRM: Chunk = Chunk { connection: 1, is_from_caller: true, number: 2 };

pub enum Fate {
    Pass,
    Drop,
    HangUp,
    Reset,
}

/// Relays the connections of two dials to `target`, and returns where it listens.
pub fn relay(
    target: SocketAddr,
    decide: impl Fn(Chunk) -> Fate + Send + Sync + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let place = listener.local_addr().unwrap();
    let decide = Arc::new(decide);
    std::thread::spawn(move || {
        for (connection, caller) in listener.incoming().take(4).enumerate() {
            let caller = Arc::new(caller.unwrap());
            let server = Arc::new(TcpStream::connect(target).unwrap());
            for (from, to) in [(&caller, &server), (&server, &caller)] {
                let is_from_caller = Arc::ptr_eq(from, &caller);
                let [from, to] = [from, to].map(Arc::clone);
                let decide = decide.clone();
                std::thread::spawn(move || {
                    copy(&from, &to, |number| decide(Chunk { connection, is_from_caller, number }));
                });
            }
        }
    });
    place
}

fn copy(mut from: &TcpStream, mut to: &TcpStream, decide: impl Fn(usize) -> Fate) {
    let mut bytes = [0; 4096];
    let mut number = 0;
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        match decide(number) {
            Fate::Pass => _ = to.write_all(&bytes[..len]),
            Fate::Drop => {}
            Fate::HangUp => break,
            Fate::Reset => {
                for end in [from, to] {
                    set_socket_linger(end, Some(Duration::ZERO)).unwrap();
                }
                break;
            }
        }
        number += 1;
    }
    // The other direction ends too, and the sockets close with it.
    let _ = to.shutdown(Shutdown::Read);
}

/// A client, and a server that it can reach only by its port.
fn pair(r: &Rank) -> (Endpoint, Endpoint) {
    let client = r.outsider("s").set("node", "client").open().unwrap();
    (client, r.outsider("s").set("node", "server").listen("127.0.0.1:0").open().unwrap())
}

/// A relay that holds the first link's `CONFIRM` until it is sent its fate.
fn holding_confirm(server: &Endpoint) -> (SocketAddr, mpsc::Sender<Fate>) {
    let (fate, fates) = mpsc::channel();
    let fates = Mutex::new(fates);
    let decide = move |chunk| {
        if chunk == CONFIRM { fates.lock().unwrap().recv().unwrap() } else { Fate::Pass }
    };
    (relay(server.listening().unwrap(), decide), fate)
}

/// The news of the cut is lost, so only the seal can tell the receiver.
fn a_buffer_that_is_used_again_after_a_cut_is_not_received(r: Rank) {
    static IS_DEAF: AtomicBool = AtomicBool::new(false);
    let (mut sender, mut receiver) = pair(&r);
    let decide = |_| if IS_DEAF.load(Ordering::SeqCst) { Fate::Drop } else { Fate::Pass };
    let to = sender.dial(relay(receiver.listening().unwrap(), decide)).unwrap();
    let source = sender.alloc(LONG).unwrap();
    let id = sender.post(Op::send(to, 1, source)).unwrap();
    eventually(|| (sender.progress(), receiver.try_probe(Match::any()).unwrap()).1);
    IS_DEAF.store(true, Ordering::SeqCst);
    sender.disconnect(to).unwrap();
    let mut source = sender.wait(id).unwrap().take_buf().unwrap();
    source.fill(1);
    assert_eq!(
        kind_of(receiver.recv_vec::<u8>(Match::any()).map(|received| received.0[0])),
        ErrorKind::PeerLost
    );
}

fn assert_silent(ep: &mut Endpoint, time: Duration) {
    assert_eq!(kind_of(ep.probe_timeout(Match::any(), time)), ErrorKind::TimedOut);
}

fn frames_that_overtake_the_opening_of_their_link_wait_for_it(r: Rank) {
    let (mut client, mut server) = pair(&r);
    let (place, confirm) = holding_confirm(&server);
    let peer = client.dial(place).unwrap();
    for number in 0..10u8 {
        client.send(peer, 1, &[number]).unwrap();
    }
    assert_silent(&mut server, Duration::from_millis(200));
    confirm.send(Fate::Pass).unwrap();
    for number in 0..10u8 {
        assert_eq!(server.recv_vec::<u8>(Match::any()).unwrap().0, [number]);
    }
}

fn frames_of_an_abandoned_link_are_not_received(r: Rank) {
    let (mut client, mut server) = pair(&r);
    let (place, confirm) = holding_confirm(&server);
    let peer = client.dial(place).unwrap();
    client.send(peer, 1, "old").unwrap();
    assert_silent(&mut server, Duration::from_millis(200));
    confirm.send(Fate::HangUp).unwrap();
    assert_eq!(kind_of(client.probe(Match::any().from(peer))), ErrorKind::PeerLost);
    let peer = client.dial(place).unwrap();
    client.send(peer, 1, "new").unwrap();
    assert_eq!(server.recv_vec::<u8>(Match::any()).unwrap().0, b"new");
}

/// A second dial asks over the control connection whether the link stands, and that question is lost.
fn a_link_outlives_the_reset_of_its_control_connection(r: Rank) {
    let (mut client, mut server) = pair(&r);
    static IS_DOOMED: AtomicBool = AtomicBool::new(false);
    let decide = |chunk: Chunk| {
        let is_doomed = chunk.connection == CONFIRM.connection && IS_DOOMED.load(Ordering::SeqCst);
        if is_doomed { Fate::Reset } else { Fate::Pass }
    };
    let place = relay(server.listening().unwrap(), decide);
    let peer = client.dial(place).unwrap();
    client.send(peer, 1, "before").unwrap();
    assert_eq!(server.recv_vec::<u8>(Match::any()).unwrap().0, b"before");
    IS_DOOMED.store(true, Ordering::SeqCst);
    assert_eq!(client.dial(place).unwrap(), peer);
    let waited = client.probe_timeout(Match::any().from(peer), Duration::from_secs(3));
    assert_eq!(kind_of(waited), ErrorKind::TimedOut);
    client.send(peer, 1, "after").unwrap();
    assert_eq!(server.recv_vec::<u8>(Match::any()).unwrap().0, b"after");
}
