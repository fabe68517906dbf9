//! The launcher's side of PMI-1: a store of keys, and a barrier. It does no I/O.
//!
//! It has one command of its own. A rank that recognises the store's name sends `closed` before its
//! peers can see its last endpoint close, since it does not finalize until it exits.

use std::collections::HashMap;

const STORE: &str = "matchwire";
const KEY_LIMIT: usize = 64;
const VALUE_LIMIT: usize = 1024;
/// Several times the longest request that the limits allow.
pub(super) const LINE_LIMIT: usize = 8192;

/// What a request means for the job, apart from its answers.
pub(super) enum Effect {
    None,
    /// The rank is opening an endpoint.
    Open,
    /// It has none left, but may open another.
    Close,
    Finalize,
    Abort(u8),
}

pub(super) struct Server {
    size: usize,
    store: HashMap<String, String>,
    /// The ranks that are in the barrier.
    waiting: Vec<usize>,
    /// A rank that will never enter a barrier again.
    departed: Option<usize>,
    /// Lines to send, each with its rank.
    pub(super) answers: Vec<(usize, String)>,
}

impl Server {
    pub(super) fn new(size: usize) -> Self {
        let mapping = ("PMI_process_mapping".to_owned(), format!("(vector,(0,1,{size}))"));
        Self { size, store: [mapping].into(), waiting: vec![], departed: None, answers: vec![] }
    }

    pub(super) fn request(&mut self, rank: usize, line: &str) -> Effect {
        let field = |key: &str| {
            let mut fields = line.split_whitespace();
            fields.find_map(|field| field.strip_prefix(key)?.strip_prefix('=')).unwrap_or_default()
        };
        let (command, key, value) = (field("cmd"), field("key"), field("value"));
        let answer = match command {
            "init" => {
                let rc = if field("pmi_version") == "1" { 0 } else { -1 };
                format!("response_to_init rc={rc} pmi_version=1 pmi_subversion=1")
            }
            "get_maxes" => {
                format!(
                    "maxes rc=0 kvsname_max=256 keylen_max={KEY_LIMIT} vallen_max={VALUE_LIMIT}"
                )
            }
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={STORE}"),
            "get_appnum" => "appnum rc=0 appnum=0".to_owned(),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.size),
            "put" if key.is_empty() || key.len() > KEY_LIMIT || value.len() > VALUE_LIMIT => {
                "put_result rc=1 msg=the_key_is_empty_or_the_key_or_value_is_too_long".to_owned()
            }
            "put" => {
                self.store.insert(key.to_owned(), value.to_owned());
                "put_result rc=0".to_owned()
            }
            "get" => match self.store.get(key) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=1 msg=there_is_no_such_key".to_owned(),
            },
            "barrier_in" => {
                self.waiting.push(rank);
                self.release_barrier();
                return Effect::Open;
            }
            "abort" => {
                return Effect::Abort(
                    field("exitcode").parse::<i32>().map_or(1, |code| code as u8),
                );
            }
            "closed" => "closed_ack rc=0".to_owned(),
            "finalize" => "finalize_ack rc=0".to_owned(),
            _ => "error rc=1 msg=the_command_is_not_supported".to_owned(),
        };
        self.answers.push((rank, format!("cmd={answer}\n")));
        match command {
            "closed" => Effect::Close,
            "finalize" => Effect::Finalize,
            _ => Effect::None,
        }
    }

    /// Fails the present barrier and all later ones, which could otherwise never end.
    pub(super) fn depart(&mut self, rank: usize) {
        self.departed.get_or_insert(rank);
        self.release_barrier();
    }

    fn release_barrier(&mut self) {
        let answer = match self.departed {
            Some(rank) => format!("cmd=barrier_out rc=1 msg=rank_{rank}_has_ended\n"),
            None if self.waiting.len() >= self.size => "cmd=barrier_out rc=0\n".to_owned(),
            None => return,
        };
        self.answers.extend(self.waiting.drain(..).map(|rank| (rank, answer.clone())));
    }
}
