//! What goes over a control connection: a head that every version has, and then a body.

use serde::{Deserialize, Serialize};

use super::{
    ConnectError, WIRE_VERSION,
    handshake::{Hello, Nonce, Welcome},
};

const MAGIC: &[u8; 6] = b"mwdoor";
/// The magic, the version and the length of the body, the last two of 16 bits.
pub(super) const HEAD: usize = 10;
pub(super) const LONGEST_BODY: usize = 8 << 10;
pub(super) const MALFORMED: &str = "a packet was malformed";

#[derive(Serialize, Deserialize)]
pub(super) enum Packet {
    /// From the listener, as soon as it has accepted.
    Challenge(Nonce),
    Hello(Hello),
    Welcome(Welcome),
    /// In place of a challenge or a welcome.
    Refusal(Refusal),
    /// The caller's agent proposes a link.
    Offer {
        provider: String,
        credit: u64,
        body: Vec<u8>,
    },
    Answer {
        credit: u64,
        body: Vec<u8>,
    },
    /// The listener cannot make the link that was offered, or the caller cannot finish it, for this reason.
    Decline(ConnectError),
    /// The caller has opened the link.
    Confirm,
    /// From one agent to the other, while their link is being probed and once it is open.
    Message(Vec<u8>),
    /// The sender's program has cut the receiver off, and the end of the connection follows.
    Evicted,
    ReadBoard {
        key: u64,
    },
    BoardValue {
        key: u64,
        value: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Refusal {
    WrongSecret,
    WrongEndpoint,
    /// The caller took too long, or too many others wait, and it may call again.
    Busy,
    /// The listener lacks descriptors or memory, as this says.
    Shortage(String),
    /// Its policy does not admit the caller, for this reason.
    NotAdmitted(String),
    /// It takes no more callers from outside its job.
    Draining,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::WrongSecret => f.write_str("the two endpoints have different secrets"),
            Self::WrongEndpoint => f.write_str("another endpoint is at that address"),
            Self::NotAdmitted(why) => write!(f, "it does not admit this one: {}", printable(why)),
            Self::Draining => f.write_str("it has stopped listening"),
            Self::Busy => f.write_str("it is busy"),
            Self::Shortage(why) => write!(f, "it refused: {}", printable(why)),
        }
    }
}

/// A peer's words, fit to be shown.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// The length of the packet that starts with `bytes`, as far as they tell. Bytes that cannot be right are refused
/// at once.
pub(super) fn length(bytes: &[u8]) -> Result<usize, String> {
    let field = |at: usize| Some(u16::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        return Err("the two sides speak different protocols".to_owned());
    }
    if let Some(other) = field(MAGIC.len()).filter(|&version| u32::from(version) != WIRE_VERSION) {
        return Err(format!(
            "the two sides speak wire versions {WIRE_VERSION} and {other}; use the same release"
        ));
    }
    match field(HEAD - 2).map_or(0, usize::from) {
        body @ ..=LONGEST_BODY => Ok(HEAD + body),
        _ => Err(MALFORMED.to_owned()),
    }
}

impl Packet {
    pub(super) fn encode(&self) -> Vec<u8> {
        let body = postcard::to_allocvec(self).expect("a packet is plain data");
        let version = (WIRE_VERSION as u16).to_le_bytes();
        [&MAGIC[..], &version, &(body.len() as u16).to_le_bytes(), &body].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, String> {
        let body = (length(bytes)? == bytes.len()).then(|| &bytes[HEAD..]);
        body.and_then(|body| postcard::from_bytes(body).ok()).ok_or_else(|| MALFORMED.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_packet_is_decoded() {
        let bytes = Packet::Decline("no".to_owned().into()).encode();
        assert!(matches!(Packet::decode(&bytes), Ok(Packet::Decline(why)) if why.reason == "no"));
        for end in 0..bytes.len() {
            assert!(length(&bytes[..end]).unwrap() > end && Packet::decode(&bytes[..end]).is_err());
        }
    }

    #[test]
    fn another_protocol_or_version_is_named_from_its_first_bytes() {
        assert!(length(b"S").unwrap_err().contains("different protocols"));
        assert!(length(b"mwdoor\x01\0").unwrap_err().contains("and 1;"));
    }
}
