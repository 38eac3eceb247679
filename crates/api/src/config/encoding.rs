//! From a file's bytes to its text, however an editor or a shell saved it.

use super::ConfigError;

/// What a ConfigMap can hold.
pub const MAX_BYTES: usize = 1 << 20;

/// The text, with no byte order mark, and `\n` at the end of each line.
///
/// Bytes that are not text become U+FFFD, which is harmless in a comment and refused in a value.
pub fn decode(bytes: &[u8]) -> Result<String, ConfigError> {
    if bytes.len() > MAX_BYTES {
        return Err(ConfigError::of_file(
            "is larger than 1 MiB, too large for a config file",
        ));
    }
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err(ConfigError::of_file("is UTF-32; save it as UTF-8"));
        }
        // Without a mark, the zero half of the first character tells the byte order.
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    for (line, content) in (1..).zip(text.lines()) {
        if let Some(control) = content.chars().find(|c| c.is_ascii_control() && *c != '\t') {
            return Err(ConfigError::at_line(
                line,
                format!("has the control character {control:?}; the file is damaged, or not text"),
            ));
        }
        if let Some(space) = false_space(content) {
            return Err(ConfigError::at_line(
                line,
                format!("has {space:?} where YAML needs a plain space"),
            ));
        }
    }
    Ok(text)
}

/// A character that looks like a space, as web pages give when copied, where a space is syntax.
/// As an indent it would move a key out of its section.
fn false_space(line: &str) -> Option<char> {
    let (at, space) = line
        .char_indices()
        .find(|(_, c)| c.is_whitespace() && !c.is_ascii())?;
    let before = line[..at].trim();
    let is_syntax = before.is_empty() || before.ends_with([':', '-']);
    (is_syntax && !before.contains('#')).then_some(space)
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, ConfigError> {
    let (pairs, []) = bytes.as_chunks() else {
        return Err(ConfigError::of_file(
            "starts as UTF-16 but ends in half a character; save it as UTF-8",
        ));
    };
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    Ok(String::from_utf16_lossy(&units))
}
