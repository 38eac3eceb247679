//! The keys that seal datagrams, and how long a replaced one is still accepted.

use std::fmt;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::aead::{CHACHA20_POLY1305, LessSafeKey, UnboundKey};
use serde::{Deserialize, Serialize};

/// How long a key stays in use after it has left the Secret, for Nodes that hear of that late.
pub const KEY_GRACE: Duration = Duration::from_secs(600);
/// Of current keys, and again of retired ones. Junk is tried against each.
const MAX_KEYS: usize = 4;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Key([u8; 32]);

/// None of these quotes the text, which may be most of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidKeys {
    #[error("it has no key")]
    Empty,
    #[error("it has {0} keys, and the limit is {MAX_KEYS}")]
    TooMany(usize),
    #[error("key {0} is not base64")]
    NotBase64(usize),
    #[error("key {position} has {length} bytes, and must have 32")]
    Length { position: usize, length: usize },
}

impl Key {
    /// Reads keys in base64, separated by white space.
    pub fn parse_list(text: &[u8]) -> Result<Vec<Self>, InvalidKeys> {
        let words = text.split(u8::is_ascii_whitespace);
        let words = Vec::from_iter(words.filter(|word| !word.is_empty()));
        match words.len() {
            0 => Err(InvalidKeys::Empty),
            1..=MAX_KEYS => words.into_iter().zip(1..).map(Self::parse).collect(),
            count => Err(InvalidKeys::TooMany(count)),
        }
    }

    fn parse((word, position): (&[u8], usize)) -> Result<Self, InvalidKeys> {
        let bytes = STANDARD.decode(word);
        let bytes = bytes.map_err(|_| InvalidKeys::NotBase64(position))?;
        let length = bytes.len();
        let bytes = bytes.try_into().map(Self);
        bytes.map_err(|_| InvalidKeys::Length { position, length })
    }

    pub(crate) fn cipher(&self) -> LessSafeKey {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.0);
        LessSafeKey::new(key.expect("the cipher takes 32 bytes"))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Key(..)")
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        STANDARD.encode(key.0)
    }
}

impl TryFrom<String> for Key {
    type Error = InvalidKeys;

    fn try_from(text: String) -> Result<Self, InvalidKeys> {
        Self::parse((text.as_bytes(), 1))
    }
}

/// What the next agent needs to gossip before it has read the Secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedKeys {
    current: Vec<Key>,
    retired: Vec<Key>,
}

pub struct Keyring {
    current: Vec<Key>,
    /// With the end of their grace, the latest first.
    retired: Vec<(Key, Instant)>,
    unsaved: bool,
}

impl Keyring {
    /// No clock outlasts an agent, so the grace of retired keys starts again.
    pub fn new(saved: SavedKeys, now: Instant) -> Self {
        let retired = saved.retired.into_iter().map(|key| (key, now + KEY_GRACE));
        Self {
            current: saved.current,
            retired: retired.collect(),
            unsaved: false,
        }
    }

    pub fn set(&mut self, keys: Vec<Key>, now: Instant) {
        if keys.is_empty() || keys == self.current {
            return;
        }
        let before = self.current.drain(..).map(|key| (key, now + KEY_GRACE));
        self.retired.splice(..0, before);
        self.retired.retain(|(key, _)| !keys.contains(key));
        self.retired.truncate(MAX_KEYS);
        (self.current, self.unsaved) = (keys, true);
    }

    /// Forgets the keys whose grace is over. Returns what to save, if that has changed.
    pub fn tick(&mut self, now: Instant) -> Option<SavedKeys> {
        let before = self.retired.len();
        self.retired.retain(|(_, until)| now < *until);
        (std::mem::take(&mut self.unsaved) || self.retired.len() != before).then(|| SavedKeys {
            current: self.current.clone(),
            retired: self.retired.iter().map(|(key, _)| key.clone()).collect(),
        })
    }

    pub fn preferred(&self) -> Option<&Key> {
        self.current.first()
    }

    /// The preferred one first.
    pub fn accepted(&self) -> impl DoubleEndedIterator<Item = &Key> {
        let retired = self.retired.iter().map(|(key, _)| key);
        self.current.iter().chain(retired)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(byte: u8) -> String {
        Key([byte; 32]).into()
    }

    #[test]
    fn a_list_is_split_at_white_space_and_its_first_fault_is_named() {
        let parse = |text: String| Key::parse_list(text.as_bytes()).map_err(|it| it.to_string());
        let two = format!(" {}\r\n\t{}\n", text(1), text(2));
        assert_eq!(parse(two), Ok(vec![Key([1; 32]), Key([2; 32])]));
        for (list, message) in [
            (" \n".to_owned(), "it has no key"),
            (text(1) + " pass-word", "key 2 is not base64"),
            ("AAAA".to_owned(), "key 1 has 3 bytes, and must have 32"),
            (
                (text(1) + " ").repeat(5),
                "it has 5 keys, and the limit is 4",
            ),
        ] {
            assert_eq!(parse(list), Err(message.to_owned()));
        }
    }

    #[test]
    fn a_replaced_key_is_accepted_and_saved_until_its_grace_ends() {
        let (now, old, new) = (Instant::now(), Key([1; 32]), Key([2; 32]));
        let mut keyring = Keyring::new(SavedKeys::default(), now);
        keyring.set(vec![old.clone()], now);
        keyring.set(vec![new.clone()], now);
        let saved = keyring.tick(now).unwrap();
        assert_eq!(keyring.tick(now), None);
        assert!(!format!("{saved:?}").contains('1'));

        let json = serde_json::to_value(saved).unwrap();
        let expected = serde_json::json!({"current": [text(2)], "retired": [text(1)]});
        assert_eq!(json, expected);
        let mut keyring = Keyring::new(serde_json::from_value(json).unwrap(), now);
        assert!(keyring.accepted().eq([&new, &old]));
        assert_eq!(keyring.tick(now + KEY_GRACE).unwrap().retired, []);
        assert!(keyring.accepted().eq([&new]));
    }
}
