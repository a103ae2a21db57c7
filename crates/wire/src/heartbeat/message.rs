//! One datagram. All numbers are big-endian:
//!
//! | Bytes | Field |
//! |---|---|
//! | 2, 1, 4 | `ML`, the version, the key's id |
//! | 8, 8 | sender and recipient |
//! | 16, 16 | stamp and echo |
//! | 1, 4 | turns and reach |
//! | 8, 8 | the digests of the sender's record and of the one it has of the recipient |
//! | 1 + 8n, 1 + 8n | the doubted and the vouched nodes |
//! | 2, 2, rest | the page's number, the count of pages, the page |
//! | 32 | HMAC-SHA-256 of all before |

use marline_model::fingerprint;
use ring::hmac;

use crate::reader::Reader;

const MAGIC: [u8; 2] = *b"ML";
const VERSION: u8 = 1;
const TAG: usize = 32;

/// No datagram is longer, so none is fragmented even at IPv6's smallest MTU.
pub const MAX_DATAGRAM: usize = 1232;
/// The most nodes in each of a message's two lists.
pub(super) const MAX_NAMED: usize = 12;
/// The most bytes of a record in one message.
pub(super) const PAGE: usize = 900;

/// The fingerprint of a node's name.
pub(super) type NodeId = u64;

/// A moment in one run of an agent. Only that agent can interpret it, so clocks need not agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stamp {
    /// Drawn at random at the start.
    pub run: u64,
    /// Microseconds since the start, and higher in each message.
    pub clock: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Message<'a> {
    pub sender: NodeId,
    pub recipient: NodeId,
    pub stamp: Stamp,
    /// The recipient's latest stamp that the sender has. A recent one proves that the message is no replay.
    pub echo: Stamp,
    /// How many more messages this exchange may have; with 0, the recipient does not reply.
    pub turns: u8,
    pub reach: u32,
    pub record: u64,
    pub known: u64,
    /// Holders that do not answer the sender.
    pub doubted: Vec<NodeId>,
    /// Nodes that the recipient doubted and the sender has just heard from.
    pub vouched: Vec<NodeId>,
    pub page: Page<'a>,
}

/// A piece of the sender's record; there is none if `count` is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Page<'a> {
    pub number: u16,
    pub count: u16,
    pub bytes: &'a [u8],
}

/// Why a datagram was ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error("it is no heartbeat")]
    Malformed,
    #[error("it has protocol version {0}, and this agent speaks version {VERSION}")]
    Version(u8),
    #[error("it is signed with a key that this agent does not have")]
    UnknownKey,
    #[error("its signature is wrong")]
    Forged,
}

/// The keys that heartbeats are signed with. Accepting several lets a cluster change its key.
#[derive(Clone, Debug)]
pub struct Keys {
    signing: Key,
    others: Vec<Key>,
}

#[derive(Clone, Debug)]
struct Key {
    id: u32,
    key: hmac::Key,
}

impl Key {
    fn new(secret: &[u8]) -> Self {
        Self { id: fingerprint(secret) as u32, key: hmac::Key::new(hmac::HMAC_SHA256, secret) }
    }
}

impl Keys {
    pub fn new<'a>(signing: &[u8], others: impl IntoIterator<Item = &'a [u8]>) -> Self {
        Self { signing: Key::new(signing), others: others.into_iter().map(Key::new).collect() }
    }

    pub(super) fn seal(&self, message: &Message) -> Vec<u8> {
        let mut out = Vec::with_capacity(160 + message.page.bytes.len());
        out.extend(MAGIC);
        out.push(VERSION);
        out.extend(self.signing.id.to_be_bytes());
        let (stamp, echo) = (message.stamp, message.echo);
        for number in [message.sender, message.recipient, stamp.run, stamp.clock, echo.run, echo.clock] {
            out.extend(number.to_be_bytes());
        }
        out.push(message.turns);
        out.extend(message.reach.to_be_bytes());
        out.extend(message.record.to_be_bytes());
        out.extend(message.known.to_be_bytes());
        for nodes in [&message.doubted, &message.vouched] {
            out.push(nodes.len().min(MAX_NAMED) as u8);
            out.extend(nodes.iter().take(MAX_NAMED).flat_map(|node| node.to_be_bytes()));
        }
        out.extend(message.page.number.to_be_bytes());
        out.extend(message.page.count.to_be_bytes());
        out.extend(message.page.bytes);
        let tag = hmac::sign(&self.signing.key, &out);
        out.extend(tag.as_ref());
        out
    }

    /// Nothing past the key's id is read before the signature is checked.
    pub(super) fn open<'a>(&self, datagram: &'a [u8]) -> Result<Message<'a>, Refused> {
        let (signed, tag) = datagram.split_last_chunk::<TAG>().ok_or(Refused::Malformed)?;
        let mut reader = Reader(signed);
        let (Some(MAGIC), Some(version), Some(id)) = (reader.array(), reader.u8(), reader.u32()) else {
            return Err(Refused::Malformed);
        };
        if version != VERSION {
            return Err(Refused::Version(version));
        }
        let key =
            [&self.signing].into_iter().chain(&self.others).find(|key| key.id == id).ok_or(Refused::UnknownKey)?;
        hmac::verify(&key.key, signed, tag).map_err(|_| Refused::Forged)?;
        fields(reader).ok_or(Refused::Malformed)
    }
}

fn fields(mut reader: Reader<'_>) -> Option<Message<'_>> {
    let stamp = |reader: &mut Reader| Some(Stamp { run: reader.u64()?, clock: reader.u64()? });
    let nodes = |reader: &mut Reader| (0..reader.u8()?).map(|_| reader.u64()).collect::<Option<Vec<_>>>();
    Some(Message {
        sender: reader.u64()?,
        recipient: reader.u64()?,
        stamp: stamp(&mut reader)?,
        echo: stamp(&mut reader)?,
        turns: reader.u8()?,
        reach: reader.u32()?,
        record: reader.u64()?,
        known: reader.u64()?,
        doubted: nodes(&mut reader)?,
        vouched: nodes(&mut reader)?,
        page: Page { number: reader.u16()?, count: reader.u16()?, bytes: reader.0 },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn largest() -> Message<'static> {
        Message {
            sender: 1,
            recipient: 2,
            stamp: Stamp { run: 3, clock: 4 },
            echo: Stamp { run: 5, clock: 6 },
            turns: 7,
            reach: 8,
            record: 9,
            known: 10,
            doubted: vec![11; MAX_NAMED],
            vouched: vec![12; MAX_NAMED],
            page: Page { number: 13, count: 14, bytes: &[15; PAGE] },
        }
    }

    #[test]
    fn the_largest_message_fits_and_reads_back() {
        let keys = Keys::new(b"secret", []);
        let datagram = keys.seal(&largest());
        assert!(datagram.len() <= MAX_DATAGRAM);
        assert_eq!(keys.open(&datagram), Ok(largest()));
    }

    #[test]
    fn version_1_keeps_its_layout() {
        let message =
            Message { doubted: vec![11], vouched: vec![], page: Page { bytes: b"{}", ..largest().page }, ..largest() };
        let datagram = Keys::new(b"secret", []).seal(&message);
        let text: String = datagram[..datagram.len() - TAG].iter().map(|byte| format!("{byte:02x}")).collect();
        let expected = "4d4c 01 7b1da3e3 0000000000000001 0000000000000002 0000000000000003 0000000000000004 \
                        0000000000000005 0000000000000006 07 00000008 0000000000000009 000000000000000a \
                        01 000000000000000b 00 000d 000e 7b7d";
        assert_eq!(text, expected.replace(' ', ""));
    }

    #[test]
    fn any_listed_key_is_accepted_and_no_other() {
        let datagram = Keys::new(b"old", []).seal(&largest());
        assert_eq!(Keys::new(b"new", [&b"old"[..]]).open(&datagram), Ok(largest()));
        assert_eq!(Keys::new(b"new", []).open(&datagram), Err(Refused::UnknownKey));
    }

    #[test]
    fn every_changed_or_cut_datagram_is_refused() {
        let keys = Keys::new(b"secret", []);
        let datagram = keys.seal(&largest());
        for at in 0..datagram.len() {
            let mut changed = datagram.clone();
            changed[at] ^= 1;
            assert!(keys.open(&changed).is_err() && keys.open(&datagram[..at]).is_err(), "byte {at}");
        }
    }

    #[test]
    fn random_fields_are_refused_or_within_the_datagram() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let limit = random.u8(1..);
            let bytes: Vec<u8> = (0..random.usize(..200)).map(|_| random.u8(..limit)).collect();
            if let Some(message) = fields(Reader(&bytes)) {
                assert_eq!(
                    75 + 8 * (message.doubted.len() + message.vouched.len()) + message.page.bytes.len(),
                    bytes.len()
                );
            }
        }
    }
}
