//! Framing, and the messages that have no structure to speak of.

use std::fmt;

use super::{HEADER, MAX_MESSAGE};

const MARKER: [u8; 16] = [0xff; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Open = 1,
    Update = 2,
    Notification = 3,
    Keepalive = 4,
    /// RFC 2918.
    RouteRefresh = 5,
}

pub(super) fn frame(kind: Kind, body: &[u8]) -> Vec<u8> {
    [&MARKER[..], &((HEADER + body.len()) as u16).to_be_bytes(), &[kind as u8], body].concat()
}

/// The first message in `stream` and its body, once it is whole. The checks are those of RFC 4271, section 6.1.
pub(super) fn first(stream: &[u8]) -> Result<Option<(Kind, &[u8])>, Notification> {
    let Some(([marker @ .., high, low, kind], rest)) = stream.split_first_chunk::<HEADER>() else { return Ok(None) };
    if *marker != MARKER {
        return Err(Notification::new(1, 1, []));
    }
    let length = usize::from(u16::from_be_bytes([*high, *low]));
    let (kind, lengths) = match kind {
        1 => (Kind::Open, 29..=MAX_MESSAGE),
        2 => (Kind::Update, 23..=MAX_MESSAGE),
        3 => (Kind::Notification, 21..=MAX_MESSAGE),
        4 => (Kind::Keepalive, HEADER..=HEADER),
        5 => (Kind::RouteRefresh, 23..=MAX_MESSAGE),
        other => return Err(Notification::new(1, 3, [*other])),
    };
    if !lengths.contains(&length) {
        return Err(Notification::new(1, 2, [*high, *low]));
    }
    Ok(rest.get(..length - HEADER).map(|body| (kind, body)))
}

/// The last message of a session, which says why it ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    code: u8,
    subcode: u8,
    data: Vec<u8>,
}

impl Notification {
    /// The reasons of RFC 4486 for which Marline ends a session that works.
    pub const SHUTDOWN: Self = Self { code: 6, subcode: 2, data: Vec::new() };
    pub const REMOVED: Self = Self { code: 6, subcode: 3, data: Vec::new() };
    pub const RECONFIGURED: Self = Self { code: 6, subcode: 6, data: Vec::new() };
    /// RFC 9384.
    pub const BFD_DOWN: Self = Self { code: 6, subcode: 10, data: Vec::new() };

    pub(super) fn new(code: u8, subcode: u8, data: impl Into<Vec<u8>>) -> Self {
        Self { code, subcode, data: data.into() }
    }

    pub(super) fn read(body: &[u8]) -> Self {
        let [code, subcode] = body.first_chunk().copied().unwrap_or_default();
        Self::new(code, subcode, body.get(2..).unwrap_or_default())
    }

    pub(super) fn message(&self) -> Vec<u8> {
        frame(Kind::Notification, &[&[self.code, self.subcode][..], &self.data].concat())
    }
}

impl fmt::Display for Notification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match (self.code, self.subcode) {
            (1, _) => "a message header is wrong",
            (2, 1) => "the BGP version is not supported",
            (2, 2) => "the ASN is not the expected one",
            (2, 3) => "the router ID is not acceptable",
            (2, 6) => "the hold time is not acceptable",
            (2, 7) => "a capability is missing, such as a common address family",
            (2, _) => "the OPEN message is wrong",
            (3, _) => "an UPDATE message is wrong",
            (4, _) => "nothing was heard within the hold time",
            (5, _) => "a message came out of turn",
            (6, 1) => "there are too many routes",
            (6, 2) => "it was shut down",
            (6, 3) => "the peer was removed from the configuration",
            (6, 4) => "it was reset",
            (6, 5) => "the connection was rejected",
            (6, 6) => "the configuration changed",
            (6, 7) => "there is another connection with the same peer",
            (6, 10) => "BFD went down",
            _ => "the reason is unknown",
        };
        write!(f, "{meaning} ({}/{})", self.code, self.subcode)?;
        // The operator's own words (RFC 9003).
        match (self.code, self.subcode, self.data.split_first()) {
            (6, 2 | 4, Some((length @ 1.., text))) => match text.get(..usize::from(*length)) {
                Some(text) => write!(f, ": {:?}", String::from_utf8_lossy(text)),
                None => Ok(()),
            },
            _ => Ok(()),
        }
    }
}
