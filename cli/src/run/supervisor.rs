//! The process that meets the other nodes, starts the ranks, has them served, and gives the job's status.

use std::{
    io::{self, PipeReader, Read},
    os::fd::AsFd,
    time::Duration,
};

use anyhow::{Context, Result};
use matchwire::internal::Mesh;
use nix::sys::prctl;
use rustix::process::{Pid, Signal};

use super::{
    DELIVERED, NodeOptions, Options,
    cluster::Cluster,
    connections::Connections,
    family,
    job::{BROKEN_PIPE, Job, Ranks, await_any, write_failure},
    limits,
    nodes::{Gathered, Layout},
    output::{Output, Source},
    rank, signals, verdict,
};
use crate::{complain, stdio::Standard};

pub(super) fn supervise(
    options: &Options,
    nodes: &NodeOptions,
    listens: bool,
    orders: PipeReader,
) -> Result<u8> {
    prctl::set_child_subreaper(true)?;
    let mut interruption = None;
    let gathered = nodes.gather(options, &mut || {
        interruption = ending_signal(&orders);
        interruption.is_some()
    });
    if let Some(signal) = interruption {
        return Ok(128 + signal.as_raw() as u8);
    }
    let Gathered { layout, mesh, keep_going } = gathered?;
    let job_key = mesh.as_ref().map(Mesh::key);
    let mut connections =
        Connections::new(&layout, job_key, keep_going).context("cannot serve the ranks")?;
    let cluster = Cluster::new(layout, mesh);
    let listener = listens.then(|| connections.listen().ok()).flatten();
    let mut ranks = Ranks::new();
    let mut sources = Vec::new();
    let started = start(
        options,
        &cluster.layout,
        listener.as_deref(),
        &mut connections,
        &mut ranks,
        &mut sources,
    );
    let output = Output::start(sources).map_err(|cause| {
        anyhow::anyhow!("cannot copy the ranks' output: {cause}{}", limits::advice(&cause))
    })?;
    let mut job = Job::new(ranks, connections, output, cluster, keep_going, orders);
    let mut complaints = Vec::new();
    let mut status = None;
    if let Err(cause) = started {
        let complaint =
            format!("cannot start {:?}: {cause}{}", options.command[0], limits::advice(&cause));
        let code = if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        job.give_up(code, &complaint);
        complaints.push(complaint);
        status = Some(code);
    }
    let served = job.serve();
    family::end_descendants();
    let blamed = served.map(|()| job.conclude());
    let is_written = job.finish_output();

    if let Some(failure) = blamed? {
        let forwarded = job.signal().filter(|&signal| failure.is_by(signal));
        let is_news = !failure.was_asked_for()
            && forwarded != Some(Signal::INT)
            && Some(failure.status()) != options.explained;
        if is_news && !keep_going {
            complaints.extend(match forwarded {
                Some(signal) => {
                    Some(format!("the job was ended by {}", verdict::name(signal.as_raw())))
                }
                None => job.describe(&failure),
            });
        }
        status = status.or(Some(failure.status()));
    }
    let lost = match job.output().failure() {
        Some((to, cause)) => {
            let (status, complaint) = write_failure(*to, cause);
            complaints.extend((status != BROKEN_PIPE).then_some(complaint));
            Some(status)
        }
        None if !is_written => {
            complaints.push("the rest of the job's output is lost, since nothing reads it".into());
            Some(1)
        }
        None => None,
    };
    if !complaints.is_empty() && job.await_room_to_complain(is_written) {
        complaints.iter().for_each(complain);
    }
    Ok(status.filter(|&status| status != 0).or(lost).unwrap_or(0))
}

/// The signal that has asked a launcher without ranks to end, if one has.
fn ending_signal(mut orders: &PipeReader) -> Option<Signal> {
    if await_any([Some(orders.as_fd())], Some(Duration::ZERO)) == [false] {
        return None;
    }
    let mut order = [0];
    if orders.read_exact(&mut order).is_err() {
        return Some(Signal::KILL);
    }
    Signal::from_named_raw((order[0] & !DELIVERED).into())
        .filter(|&signal| signals::is_ending(signal))
}

/// What has been started stays in `ranks` and `sources`, even after an error.
fn start(
    options: &Options,
    layout: &Layout,
    listener: Option<&str>,
    connections: &mut Connections,
    ranks: &mut Ranks,
    sources: &mut Vec<Source>,
) -> io::Result<()> {
    let cores = if options.no_bind { Vec::new() } else { rank::share_cores(options.ranks) };
    for (place, number) in layout.local_ranks().enumerate() {
        let share = cores.get(place).copied();
        let (mut child, socket) = rank::start(options, number, layout.size(), share, listener)?;
        ranks.insert(Pid::from_child(&child), number);
        if let Some((output, errors)) = child.stdout.take().zip(child.stderr.take()) {
            let label = format!("[{number}] ");
            sources.push(Source {
                pipe: output.into(),
                label: label.clone(),
                to: Standard::Output,
            });
            sources.push(Source { pipe: errors.into(), label, to: Standard::Error });
        }
        connections.add_inherited(number, socket)?;
    }
    Ok(())
}
