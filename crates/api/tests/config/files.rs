//! Files as people and their tools save them.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use seine_api::config::AgentConfig;

use crate::{DEFAULTS, TUNED, assert_refused, load, refusal, tuned};

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

#[test]
fn encodings_and_line_ends_do_not_change_the_result() {
    let marked = format!("\u{feff}{}", TUNED.replace('\n', "\r\n"));
    for file in [
        marked.clone().into_bytes(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(TUNED, u16::to_le_bytes),
        utf16(TUNED, u16::to_be_bytes),
        TUNED.replace('\n', "\r").into_bytes(),
        [b"# caf\xe9\n", TUNED.as_bytes()].concat(),
    ] {
        assert_eq!(load(file), tuned());
    }
    let windows = utf16("\u{feff}\r\n\r\nnoSNAT: 2\r\n", u16::to_le_bytes);
    assert_refused(windows, "line 3: noSNAT: ", "true or false");
}

#[test]
fn layout_and_quoting_do_not_change_the_result() {
    for file in [
        format!("---\n{TUNED}---\n# nothing more\n"),
        format!("%YAML 1.1\n---\n{TUNED}...\n"),
        TUNED.trim_end().to_owned(),
        TUNED.replace('\n', " \t\n\n"),
        TUNED.replace('\n', "\n    "),
        TUNED.replace(": ", " :   "),
        TUNED.replace(": ", ":\t"),
        TUNED
            .replace("true", "\"true\"")
            .replace("false", "'False'"),
        TUNED.replace("true", "yes").replace("false", "OFF"),
        TUNED.replace("1400", "\" 1400 \""),
        TUNED.replace("16777216", "16_777_216"),
        TUNED
            .replacen("true", "&on true", 1)
            .replace(": true", ": *on"),
    ] {
        assert_eq!(load(file), tuned());
    }
}

#[test]
fn what_is_empty_or_null_is_the_default() {
    for file in [
        "",
        "\u{feff}",
        "# a comment\n\n",
        "---\n",
        "null",
        "{}",
        "featureGates:\n#  Egress: true\nantreaProxy: {}\nebpf: ~\nmulticluster:\n  wireGuard:",
        "tunnelType: ''\nhostGateway:\nnoSNAT: null\ntransportInterfaceCIDRs:",
    ] {
        assert_eq!(load(file), AgentConfig::default(), "{file:?}");
    }
}

#[test]
fn a_file_that_cannot_be_read_one_way_is_refused_with_the_cause() {
    for (file, start, cause) in [
        (
            "noSNAT: true\n\nnoSNAT: false",
            "line 3: noSNAT: ",
            "line 1",
        ),
        ("ebpf: {}\nebpf: {}", "line 2: ebpf: ", "twice"),
        ("antreaProxy:\n\tenable: false", "line 2: ", "tabs"),
        (
            "ebpf:\n\u{a0}\u{a0}maxServices: 99",
            "line 2: ",
            "plain space",
        ),
        ("apiPort:\u{a0}1\nnoSNAT: true", "line 1: ", "plain space"),
        ("```yaml\nnoSNAT: true\n```", "line 1: ", "Markdown"),
        (
            "kubeAPIServerOverride: [fd5e::10]:6443",
            "line 1: ",
            "quotes",
        ),
        ("noSNAT: true\n---\napiPort: 1", "line 3: ", "second YAML"),
        (
            "noSNAT: true\n\0apiPort: 1",
            "line 2: ",
            "control character",
        ),
        ("noSNAT: true\napiPort: 1: 2", "line 2: ", "apiPort"),
        ("noSNAT:true", "line 1: ", "key: value"),
        ("- noSNAT: true", "line 1: ", "found a list"),
        ("hostGateway: !env GW", "line 1: ", "tag"),
        ("ebpf: &a {maxServices: *a}", "line 1: ", "alias"),
        ("ebpf: {<<: {maxServices: 99}}", "line 1: ", "merge keys"),
        (
            "apiVersion: v1\nkind: ConfigMap\ndata:\n  antrea-agent.conf: |\n    noSNAT: true",
            "line 1: ",
            "ConfigMap",
        ),
    ] {
        assert_refused(file, start, cause);
    }
    assert_refused(b"ovsBridge: caf\xe9", "line 1: ovsBridge: ", "UTF-8");
    assert_refused(b"\xff\xfea\0b", "", "UTF-16");
    assert_refused(b"\xff\xfe\0\0a\0\0\0", "", "UTF-32");
}

#[test]
fn aliases_and_nesting_cannot_exhaust_memory_or_the_stack() {
    let chain = |copies: usize, levels: usize| {
        (1..levels).fold("k0: &a0 x\n".to_owned(), |file, level| {
            let items = format!("*a{},", level - 1).repeat(copies);
            file + &format!("k{level}: &a{level} [{items}]\n")
        })
    };
    assert_refused(chain(9, 20), "line ", "aliases expand");
    assert_refused(chain(1, 10_000), "line ", "nested too deeply");
    assert_refused("[".repeat(100_000), "line 1: ", "YAML");
    assert_refused("- ".repeat(100_000), "line 1: ", "YAML");
}

#[test]
fn a_message_stays_short_and_holds_no_raw_text() {
    let many: String = (0..5000).map(|n| format!("key{n}: 1\n")).collect();
    assert!(refusal(many).ends_with("and 4900 more problems"));
    assert!(refusal(format!("noSNAT: {}", "é".repeat(50_000))).len() < 200);
    let message = refusal("\"a\\nb\\e\": 1\ntunnelType: \"c\\nd\\e\"");
    assert_eq!(message.matches(char::is_control).count(), 1, "{message}");
}

#[test]
fn a_missing_or_huge_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let huge = folder.path().join("huge");
    let file = std::fs::File::create(&huge).unwrap();
    file.set_len(1 << 30).unwrap();
    for (path, cause) in [
        (huge, "is larger than 1 MiB"),
        (folder.path().join("missing"), "cannot be read: "),
        (folder.path().to_owned(), "cannot be read: "),
    ] {
        let message = AgentConfig::load(&path).unwrap_err().to_string();
        let start = format!("{}: {cause}", path.display());
        assert!(message.starts_with(&start), "{message}");
    }
}

/// Whatever the file, the loader returns, and an error is lines of plain text.
fn check_survives(file: &[u8]) -> Result<(), TestCaseError> {
    if let Err(error) = AgentConfig::parse(file) {
        let message = error.to_string();
        prop_assert!(!message.is_empty());
        prop_assert!(!message.contains(|c: char| c.is_control() && c != '\n'));
    }
    Ok(())
}

const SYNTAX: &[&str] = &[
    "", "\n", " ", "\t", ": ", "- ", "? ", "[", "]", "{", "}", ",", "&a ", "*a", "!", "!!", "|",
    ">", "'", "\"", "\\", "#", "%", "---\n", "...\n", ".", "/", "0", "é", "\u{85}", "\u{feff}",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn arbitrary_bytes_never_panic(file in prop::collection::vec(any::<u8>(), 0..24)) {
        check_survives(&file)?;
    }

    #[test]
    fn arbitrary_yaml_syntax_never_panics(parts in prop::collection::vec(select(SYNTAX), 0..24)) {
        check_survives(parts.concat().as_bytes())?;
    }

    #[test]
    fn a_damaged_config_never_panics(
        sample in select(&[TUNED, DEFAULTS][..]),
        edits in prop::collection::vec((any::<Index>(), 0..4usize, select(SYNTAX)), 1..4),
    ) {
        let mut file = sample.as_bytes().to_vec();
        for (at, removed, inserted) in edits {
            let at = at.index(file.len() - removed);
            file.splice(at..at + removed, inserted.bytes());
        }
        check_survives(&file)?;
    }
}
