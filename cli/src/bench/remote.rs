//! A benchmark between two machines with no launcher. The caller sends its command line, and the listener
//! takes the second part in whatever that measures.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use clap::Parser;
use matchwire::{Builder, Endpoint, Fresh, Match, Op, Peer, internal::Origin};

use super::{
    Case, Options,
    crew::{Crew, Seat},
    report::Report,
};
use crate::{Arguments, Command, complain};

const REQUEST_TAG: u64 = 20;
/// An endpoint's port for each further thread.
const PORT_TAG: u64 = 21;
const JOIN_TAG: u64 = 22;
const LONGEST_REQUEST: usize = 1 << 16;
/// The two sides must take the same steps.
const VERSION: &str = env!("CARGO_PKG_VERSION");

fn seat(other: Peer, leads: bool) -> Option<Seat> {
    Some(Seat { other, leads, pairs: None })
}

pub(super) fn serve(options: &Options, place: &str) -> Result<u8> {
    let mut place = place.to_owned();
    loop {
        // Each caller gets a fresh endpoint, so nothing that an earlier one left can match.
        let mut ep = options.builder().listen(&place).open()?;
        let here = ep.listening().context("the endpoint does not listen")?;
        place = here.to_string();
        complain(format_args!("listening at {here}"));
        match attend(&mut ep, options.builder(), here) {
            Err(error) if options.keep_listening => complain(format_args!("{error:#}")),
            Ok(()) if options.keep_listening => {}
            outcome => return outcome.map(|()| 0),
        }
    }
}

fn attend(ep: &mut Endpoint, builder: Builder, here: SocketAddr) -> Result<()> {
    let (arrived, request) =
        ep.run(Op::recv(Match::tag(REQUEST_TAG), Fresh::<u8>::up_to_bytes(LONGEST_REQUEST)));
    let caller = arrived?.peer();
    let request = String::from_utf8_lossy(&request);
    let (version, arguments) = request.split_once('\0').unwrap_or_default();
    ep.send(caller, REQUEST_TAG, VERSION)?;
    let options = match Arguments::try_parse_from(arguments.split('\0'))
        .map(|parsed| parsed.command)
    {
        Ok(Command::Bench(options)) if version == VERSION => options,
        _ => bail!(
            "the caller has version {version:?}, and this is {VERSION}; use the same on both machines"
        ),
    };
    let mut waiting = Vec::new();
    for _ in 1..options.threads {
        let extra = builder.clone().listen(SocketAddr::new(here.ip(), 0)).open()?;
        ep.send(caller, PORT_TAG, &[extra.listening().map_or(0, |place| place.port())])?;
        waiting.push(extra);
    }
    // The caller says when all have dialled, so none of them is waited for in vain.
    ep.recv(Match::tag(JOIN_TAG).from(caller), &mut [0u8; 0])?;
    let mut waiting = waiting.into_iter();
    let open = |_| {
        let mut extra = waiting.next().context("a thread has no endpoint")?;
        let other = extra
            .run_timeout(
                Op::recv(Match::tag(JOIN_TAG), &mut [0u8; 0]),
                std::time::Duration::from_secs(10),
            )
            .0?
            .peer();
        Ok((extra, seat(other, false)))
    };
    Crew::run(&options, &options.cases()?, (ep, seat(caller, false)), open, None)
}

pub(super) fn measure(options: &Options, place: &str, cases: &[Case]) -> Result<u8> {
    let is_secret = |choice: &matchwire::internal::Choice| {
        choice.setting().name() == "secret" && choice.origin() != Origin::Default
    };
    if !options.builder().settings()?.iter().any(is_secret) {
        bail!("set MATCHWIRE_SECRET to the same long, random text on both machines");
    }
    let mut report = Report::new(options, cases, 2)?;
    let mut ep = options.builder().open()?;
    let server = ep.dial(place)?;
    let arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    ep.send(
        server,
        REQUEST_TAG,
        &*Vec::from_iter([VERSION.to_owned()].into_iter().chain(arguments)).join("\0"),
    )?;
    let version = ep
        .recv_vec::<u8>(Match::tag(REQUEST_TAG).from(server))
        .context("the listener was busy with another caller")?
        .0;
    if version != VERSION.as_bytes() {
        bail!(
            "the listener has version {:?}, and this is {VERSION}; use the same on both machines",
            String::from_utf8_lossy(&version)
        );
    }
    let host = place.rsplit_once(':').unwrap_or_default().0;
    let mut extras = Vec::new();
    for _ in 1..options.threads {
        let mut port = [0u16];
        let mut extra = options.builder().open()?;
        ep.recv(Match::tag(PORT_TAG).from(server), &mut port)?;
        let other = extra.dial(format_args!("{host}:{}", port[0]))?;
        extra.send(other, JOIN_TAG, &[0u8; 0])?;
        extras.push((extra, seat(other, true)));
    }
    ep.send(server, JOIN_TAG, &[0u8; 0])?;
    let open = |_| extras.pop().context("a thread has no endpoint");
    Crew::run(options, cases, (&mut ep, seat(server, true)), open, Some(&mut report))?;
    report.finish()
}
