//! How the two ends of a control connection prove that they know the secret.
//!
//! The listener sends a nonce, and the caller a [`Hello`] with another. Each proof covers both, and its role, so it
//! is good for one connection and one direction. The caller proves first, so a stranger who calls learns nothing.

use serde::{Deserialize, Serialize};

use super::{Admission, Secret, packet::Refusal, route::UnixName};
use crate::EndpointId;

pub(super) type Nonce = [u8; 16];
type Proof = [u8; 32];

#[derive(Clone, Copy, Serialize)]
pub(super) struct Nonces {
    pub(super) listener: Nonce,
    pub(super) caller: Nonce,
}

impl Nonces {
    fn prove(&self, secret: &Secret, role: &str, claim: &impl Serialize) -> blake3::Hash {
        secret.prove(&postcard::to_allocvec(&(role, self, claim)).expect("a claim is plain data"))
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    nonce: Nonce,
    pub(super) from: EndpointId,
    /// Absent if the caller knows only a host and a port.
    pub(super) to: Option<EndpointId>,
    pub(super) credential: Vec<u8>,
    proof: Proof,
}

impl Hello {
    pub(super) fn new(
        admission: &Admission,
        nonces: Nonces,
        to: Option<EndpointId>,
        credential: &[u8],
    ) -> Self {
        let proof =
            nonces.prove(&admission.secret, "hello", &(admission.id, to, credential)).into();
        Self {
            nonce: nonces.caller,
            from: admission.id,
            to,
            credential: credential.to_vec(),
            proof,
        }
    }

    pub(super) fn verify(&self, admission: &Admission, listener: Nonce) -> Result<Nonces, Refusal> {
        let nonces = Nonces { listener, caller: self.nonce };
        // Another job's endpoint has another secret too, but that is not what is wrong.
        if self.to.is_some_and(|to| to != admission.id || to == self.from) {
            return Err(Refusal::WrongEndpoint);
        }
        let claim = (self.from, self.to, &self.credential[..]);
        if nonces.prove(&admission.secret, "hello", &claim) != self.proof {
            return Err(Refusal::WrongSecret);
        }
        Ok(nonces)
    }
}

/// What a listener tells a caller who has proved the secret.
#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    pub(super) id: EndpointId,
    /// Its providers that suit the connection, best first.
    pub(super) providers: Vec<String>,
    /// Its Unix socket, for a caller who knows only its port.
    pub(super) unix: Option<UnixName>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    introduction: Introduction,
    proof: Proof,
}

impl Welcome {
    pub(super) fn new(secret: &Secret, nonces: Nonces, introduction: Introduction) -> Self {
        Self { proof: nonces.prove(secret, "welcome", &introduction).into(), introduction }
    }

    pub(super) fn verify(self, secret: &Secret, nonces: Nonces) -> Option<Introduction> {
        (nonces.prove(secret, "welcome", &self.introduction) == self.proof)
            .then_some(self.introduction)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Budget;

    const NONCES: Nonces = Nonces { listener: [1; _], caller: [2; _] };

    fn admission(rank: u32, secret: &[u8]) -> Admission {
        Admission {
            id: EndpointId { job: 7, rank },
            secret: Secret::new(secret),
            budget: Budget::new(0),
        }
    }

    #[test]
    fn a_hello_is_good_for_one_listener_one_secret_and_one_challenge() {
        let listener = admission(0, b"s");
        let hello = Hello::new(&admission(1, b"s"), NONCES, Some(listener.id), b"token");
        assert!(hello.verify(&listener, NONCES.listener).is_ok());
        assert!(matches!(hello.verify(&listener, [3; _]), Err(Refusal::WrongSecret)));
        assert!(matches!(
            hello.verify(&admission(0, b"t"), NONCES.listener),
            Err(Refusal::WrongSecret)
        ));
        assert!(matches!(
            hello.verify(&admission(2, b"t"), NONCES.listener),
            Err(Refusal::WrongEndpoint)
        ));
    }

    #[test]
    fn a_welcome_cannot_be_played_to_a_later_call() {
        let Admission { id, secret, .. } = admission(0, b"s");
        let welcome = || {
            Welcome::new(&secret, NONCES, Introduction { id, providers: Vec::new(), unix: None })
        };
        assert!(welcome().verify(&secret, NONCES).is_some());
        assert!(welcome().verify(&secret, Nonces { caller: [3; _], ..NONCES }).is_none());
    }
}
