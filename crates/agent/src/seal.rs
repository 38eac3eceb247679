//! A checksum as the last field of a JSON object.
//!
//! A flipped bit can leave valid JSON with another Pod's name or a format from the future in it.

use serde::Serialize;
use serde::de::Error as _;

use crate::file::checksum;

const FIELD: &[u8] = br#","crc32":"#;

/// `object` must have a field.
pub fn seal(object: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(object)?;
    bytes.pop();
    let end = format!("{}}}", checksum(&bytes));
    Ok([&bytes, FIELD, end.as_bytes()].concat())
}

/// An object without a checksum passes, so that one can be written by hand.
pub fn check(bytes: &[u8]) -> serde_json::Result<()> {
    let Some(at) = bytes.windows(FIELD.len()).rposition(|it| it == FIELD) else {
        return Ok(());
    };
    let end = format!("{}}}", checksum(&bytes[..at]));
    match bytes[at + FIELD.len()..].trim_ascii_end() == end.as_bytes() {
        true => Ok(()),
        false => Err(serde_json::Error::custom("its checksum does not match")),
    }
}

/// For comparing what was written with a fixture.
#[cfg(test)]
pub fn unsealed(bytes: &[u8]) -> serde_json::Value {
    check(bytes).unwrap();
    let mut object: serde_json::Value = serde_json::from_slice(bytes).unwrap();
    object.as_object_mut().unwrap().remove("crc32");
    object
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn no_flipped_bit_changes_what_is_read() {
        let object = json!({"format": 1, "name": r#"x,"crc32":1"#});
        let sealed = seal(&object).unwrap();
        assert_eq!(unsealed(&sealed), object);
        for bit in 0..8 * sealed.len() {
            let mut damaged = sealed.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            if let Ok(read) =
                check(&damaged).and_then(|()| serde_json::from_slice::<Value>(&damaged))
            {
                assert_eq!(
                    [&read["format"], &read["name"]],
                    [&object["format"], &object["name"]]
                );
            }
        }
    }
}
