//! The real clock, scheduler, files and signal.

pub(crate) mod observing;
pub(crate) mod tuning;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use matchwire_core::setup::{AnyProvider, Dialer, Host};
use matchwire_transport::Sleep;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::{
    observing::{SignalThread, TraceFile},
    tuning::Tuning,
};
use crate::{Result, dialer::LookUp, settings::Values};

pub(crate) struct System {
    /// Always empty between sleeps, and kept for its memory.
    descriptors: Vec<PollFd<'static>>,
    tuning: Option<Tuning>,
    dialer: Arc<LookUp>,
    report_signal: Option<i32>,
    trace: Option<TraceFile>,
    signal_thread: Option<SignalThread>,
}

impl System {
    pub(crate) fn new(values: &Values, dialer: LookUp, trace: Option<TraceFile>) -> Result<Self> {
        let tuning = values.config.collectives.tunes.then(|| Tuning::open(&values.tuning_file));
        Ok(Self {
            descriptors: Vec::new(),
            tuning: tuning.transpose()?,
            dialer: dialer.into(),
            report_signal: values.report_signal,
            trace,
            signal_thread: None,
        })
    }
}

/// An empty vector in the same allocation.
fn recycle<'b>(mut descriptors: Vec<PollFd<'_>>) -> Vec<PollFd<'b>> {
    descriptors.clear();
    descriptors.into_iter().map(|_| unreachable!()).collect()
}

impl Host for System {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn recall(&self, class: &str) -> Option<&str> {
        self.tuning.as_ref()?.recall(class)
    }

    fn remember(&mut self, class: &str, algorithm: &str) {
        if let Some(tuning) = &mut self.tuning {
            tuning.remember(class, algorithm);
        }
    }

    fn write_trace(&mut self, events: &str) {
        if let Some(file) = &mut self.trace {
            file.append(events);
        }
    }

    fn on_request(&mut self, report: Box<dyn Fn() + Send>) -> Result<()> {
        self.signal_thread =
            self.report_signal.map(|signal| SignalThread::start(signal, report)).transpose()?;
        Ok(())
    }

    fn dialer(&self) -> Option<Arc<dyn Dialer>> {
        Some(self.dialer.clone())
    }

    fn yield_now(&mut self) {
        std::thread::yield_now();
    }

    fn sleep(&mut self, providers: &[AnyProvider], timeout: Option<Duration>, nap: Duration) {
        let mut descriptors = recycle(std::mem::take(&mut self.descriptors));
        let mut watch = |file| descriptors.push(PollFd::from_borrowed_fd(file, PollFlags::IN));
        let timeout = match providers
            .iter()
            .map(|provider| provider.as_provider().sleep_on(&mut watch))
            .min()
        {
            Some(Sleep::No) => Some(Duration::ZERO),
            Some(Sleep::Lightly) => Some(nap.min(timeout.unwrap_or(nap))),
            Some(Sleep::Soundly) | None => timeout,
        };
        // Whatever ends the sleep, the caller looks again.
        let _ = poll(
            &mut descriptors,
            timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref(),
        );
        self.descriptors = recycle(descriptors);
    }
}
