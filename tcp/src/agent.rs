//! The provider's part on the control thread. A link is the control connection itself, once both sides have agreed.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use matchwire_transport::{
    LinkId, NAP, nap_after,
    wireup::{
        Agent, ConnId, ConnectError, Connections, Departure, End, Exit, Meeting, Message, Opening,
        Readiness,
    },
};

use crate::{CAPABILITIES, NAME, Shared, socket};

/// The longest time between reviews of the links that are in use.
const REVIEW: Duration = Duration::from_secs(1);

pub(crate) struct TcpAgent {
    shared: Arc<Shared>,
    /// The control connections of the links that the core has ended.
    disconnects: mpsc::Receiver<ConnId>,
    job: u64,
    keepalive: Duration,
    linger: Duration,
    /// The control connection of each link that has been named and not opened.
    drafts: hashbrown::HashMap<LinkId, ConnId>,
    exit: Option<Exit>,
    last_review: Instant,
    /// Since when something has been polled for.
    polling_since: Option<Instant>,
    watches_sockets: bool,
    timeout: Option<Duration>,
    departure: Departure,
}

impl TcpAgent {
    pub(crate) fn new(
        shared: Arc<Shared>,
        disconnects: mpsc::Receiver<ConnId>,
        job: u64,
        keepalive: Duration,
        linger: Duration,
    ) -> Self {
        Self {
            shared,
            disconnects,
            job,
            keepalive,
            linger,
            drafts: hashbrown::HashMap::new(),
            exit: None,
            last_review: Instant::now(),
            polling_since: None,
            watches_sockets: true,
            timeout: None,
            departure: Departure::Gone,
        }
    }

    fn draft(&mut self, meeting: &Meeting) -> (LinkId, Message) {
        let link = self.shared.lock().name_link();
        if let Some(near) = meeting.near {
            self.shared.near.get_or_init(|| near);
        }
        self.drafts.insert(link, meeting.conn);
        (link, Message::default())
    }
}

impl Agent for TcpAgent {
    fn name(&self) -> &'static str {
        NAME
    }

    fn suits(&self, is_unix: bool) -> bool {
        !is_unix
    }

    fn offer(&mut self, meeting: &Meeting) -> Result<(LinkId, Message), ConnectError> {
        Ok(self.draft(meeting))
    }

    fn answer(&mut self, meeting: &Meeting, _: Message) -> Result<(LinkId, Message), ConnectError> {
        Ok(self.draft(meeting))
    }

    fn complete(&mut self, _: LinkId, _: Message) -> Result<Readiness, ConnectError> {
        Ok(Readiness::Ready)
    }

    fn open(&mut self, conns: &mut Connections, opening: Opening) {
        let conn = self.drafts.remove(&opening.link).expect("the link has been named");
        let stream = conns.take_stream(conn).expect("a link is opened over a socket");
        socket::limit_backoff(&stream, self.keepalive / 10);
        socket::spare_pacing(&stream);
        let is_rank = opening.peer.job == self.job;
        self.shared.lock().open(opening.connection(CAPABILITIES), conn, is_rank, stream);
    }

    fn abandon(&mut self, link: LinkId) {
        self.drafts.remove(&link);
        self.shared.lock().abandon(link);
    }

    /// The wire-up reads nothing from a stream that has been taken.
    fn ended(&mut self, _: &mut Connections, _: LinkId, _: End) {}

    fn wait_on<'a>(&'a self, watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Option<Duration> {
        watch(self.shared.signals.timer());
        if self.watches_sockets {
            watch(self.shared.epoll.as_fd());
        }
        self.timeout
    }

    fn work(&mut self, conns: &mut Connections, _: bool) {
        let now = Instant::now();
        let mut links = self.shared.lock();
        self.disconnects.try_iter().for_each(|conn| conns.disown(conn));
        for conn in links.stand_in(now, self.exit.is_some()) {
            conns.release(conn);
        }
        links.remove_closed(now, self.linger);
        let period = REVIEW.min(self.keepalive / 4);
        if now - self.last_review >= period {
            self.last_review = now;
            links.review(self.keepalive, period);
        }
        if let Some(exit) = &self.exit {
            exit.keep_waiting();
        }
        self.exit.take_if(|exit| !links.delays_exit(exit, now));
        links.tell_program();
        let polls = links.needs_polling() || self.exit.is_some();
        self.polling_since = self.polling_since.or(Some(now)).filter(|_| polls);
        let nap = self.polling_since.map(|since| nap_after(now - since).max(NAP / 8));
        self.timeout =
            nap.or(links.needs_review().then(|| period.saturating_sub(now - self.last_review)));
        self.watches_sockets = links.is_unattended();
        self.departure = if links.is_empty() {
            Departure::Gone
        } else if links.has_last_words(now) {
            Departure::Awaited
        } else {
            Departure::Lingering
        };
    }

    fn exit(&mut self, exit: Exit) {
        self.exit = Some(exit);
    }

    fn leave(&mut self, conns: &mut Connections) {
        for conn in self.shared.lock().close_all() {
            conns.disown(conn);
        }
    }

    fn departure(&self) -> Departure {
        self.departure
    }
}
