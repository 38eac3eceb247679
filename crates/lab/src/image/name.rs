//! An image's name, in the full form that container runtimes store.

use crate::{Error, Result};

pub struct Name {
    /// With its registry.
    repository: String,
    pub tag: String,
}

impl Name {
    pub fn parse(text: &str, default_tag: &str) -> Result<Self> {
        let (repository, tag) = match text.rsplit_once(':') {
            Some((repository, tag)) if !tag.contains('/') => (repository, tag),
            _ => (text, default_tag),
        };
        let (registry, path) = match repository.split_once('/') {
            Some((first, path)) if first.contains(['.', ':']) || first == "localhost" => {
                (first, path)
            }
            _ => ("docker.io", repository),
        };
        let word = |word: &str, marks: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let valid = word(registry, ".-:")
            && path
                .split('/')
                .all(|part| word(part, "._-") && part == part.to_lowercase())
            && word(tag, "._-")
            && tag.len() <= 128;
        if !valid {
            return Err(Error::Invalid(format!(
                "{text:?} is not an image name such as registry.example/seine:1.0"
            )));
        }
        let library = if registry == "docker.io" && !path.contains('/') {
            "library/"
        } else {
            ""
        };
        Ok(Self {
            repository: format!("{registry}/{library}{path}"),
            tag: tag.into(),
        })
    }

    pub fn full(&self) -> String {
        format!("{}:{}", self.repository, self.tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_completed_as_kubelet_completes_it() {
        for (given, full) in [
            ("seine", "docker.io/library/seine:9"),
            ("me/seine:v1", "docker.io/me/seine:v1"),
            ("localhost:5000/seine", "localhost:5000/seine:9"),
            ("lab.local/toolbox:1", "lab.local/toolbox:1"),
        ] {
            assert_eq!(Name::parse(given, "9").unwrap().full(), full);
        }
    }

    #[test]
    fn a_malformed_name_is_refused() {
        for given in ["", "Seine", "seine:", "a b", "a//b", "seine@sha256:00"] {
            assert!(Name::parse(given, "9").is_err(), "{given:?}");
        }
    }
}
