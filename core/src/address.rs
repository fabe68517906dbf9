//! Who an endpoint is and where it listens, in a form that can travel.

use std::{fmt, str::FromStr};

use matchwire_transport::EndpointId;

use crate::{Error, Result};

const VERSION: u8 = 1;
const PREFIX: &str = "matchwire:";
const ROUTE: &str = "route";

/// Where to reach one incarnation of an endpoint. It holds no secret, and travels as text
/// (`to_string`, `parse`) or as bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
#[doc(alias = "worker address")]
pub struct Address {
    pub(crate) id: EndpointId,
    /// Each with its name. The format leaves room for more than the route.
    parts: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Address {
    /// The address of the endpoint that its connector reaches by `route`.
    #[doc(hidden)]
    pub fn new(id: EndpointId, route: Vec<u8>) -> Self {
        Self { id, parts: vec![(ROUTE.into(), route)] }
    }

    #[doc(hidden)]
    pub fn route(&self) -> Option<&[u8]> {
        self.part(ROUTE)
    }

    fn part(&self, wanted: &str) -> Option<&[u8]> {
        let found = self.parts.iter().find(|(name, _)| name == wanted.as_bytes());
        found.map(|(_, bytes)| &bytes[..])
    }

    /// The address as bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION];
        bytes.extend(self.id.job.to_le_bytes());
        bytes.extend(self.id.rank.to_le_bytes());
        bytes.push(self.parts.len() as u8);
        for field in self.parts.iter().flat_map(|(name, part)| [name, part]) {
            bytes.extend((field.len() as u16).to_le_bytes());
            bytes.extend(field);
        }
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [VERSION, rest @ ..] => Self::decode(rest)
                .ok_or_else(|| Error::invalid("the address is cut short or has bytes left over")),
            [version, ..] => Err(Error::invalid(format_args!(
                "the address has format version {version}, and this build reads version {VERSION}"
            ))),
            [] => Err(Error::invalid("the address is empty")),
        }
    }

    fn decode(mut rest: &[u8]) -> Option<Self> {
        fn array<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
            rest.split_off(..N)?.try_into().ok()
        }
        fn field(rest: &mut &[u8]) -> Option<Vec<u8>> {
            let len = u16::from_le_bytes(array(rest)?);
            Some(rest.split_off(..usize::from(len))?.to_vec())
        }
        let job = u64::from_le_bytes(array(&mut rest)?);
        let rank = u32::from_le_bytes(array(&mut rest)?);
        let [count] = array(&mut rest)?;
        let parts = (0..count).map(|_| Some((field(&mut rest)?, field(&mut rest)?)));
        let parts = parts.collect::<Option<_>>()?;
        rest.is_empty().then_some(Self { id: EndpointId { job, rank }, parts })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", hex::encode(self.to_bytes()))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Address {
    type Err = Error;

    /// Ignores case and white space, so that an address survives being pasted.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        let digits = text
            .strip_prefix(PREFIX)
            .ok_or_else(|| Error::invalid(format_args!("an address starts with `{PREFIX}`")))?;
        let bytes = hex::decode(digits)
            .map_err(|cause| Error::invalid(format_args!("the address is damaged: {cause}")))?;
        Self::from_bytes(&bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = "matchwire:0108070605040302010900000001030073686d0200abcd";

    #[test]
    fn version_1_opens_and_is_written_unchanged() {
        let address: Address = VERSION_1.parse().unwrap();
        assert_eq!(address.id, EndpointId { job: 0x0102030405060708, rank: 9 });
        assert_eq!(address.part("shm"), Some(&[0xab, 0xcd][..]));
        assert_eq!(address.to_string(), VERSION_1);
    }

    #[test]
    fn pasted_text_opens() {
        let pasted = format!("  {}\r\n{} ", VERSION_1[..30].to_uppercase(), &VERSION_1[30..]);
        assert_eq!(pasted.parse::<Address>().unwrap().to_string(), VERSION_1);
    }

    #[test]
    fn every_truncation_and_a_later_version_are_refused() {
        for end in 0..VERSION_1.len() {
            assert!(VERSION_1[..end].parse::<Address>().is_err(), "{end}");
        }
        let error = VERSION_1.replace(":01", ":02").parse::<Address>().unwrap_err();
        assert!(error.to_string().contains("version 2"), "{error}");
    }
}
