//! `kubeAPIServerOverride`, in both files and as a Helm value.

use seine_api::config::ControllerConfig;

use crate::release::{render, render_set};
use crate::{assert_refused, load, refusal};

const BOTH: [&str; 2] = ["https://a.example:6443", "https://[fd5e::10]:6443"];

fn of_controller(file: &str) -> Vec<String> {
    ControllerConfig::parse(file.as_bytes())
        .unwrap()
        .api_servers
}

#[test]
fn the_api_server_becomes_a_url() {
    for (written, url) in [
        ("api.example", "https://api.example"),
        ("api.example:6443", "https://api.example:6443"),
        ("198.18.0.10", "https://198.18.0.10"),
        ("fd5e::10", "https://[fd5e::10]"),
        ("[fd5e::10]", "https://[fd5e::10]"),
        ("[fd5e::10]:6443", "https://[fd5e::10]:6443"),
        ("HTTPS://api.example:6443/", "https://api.example:6443"),
        ("http://127.0.0.1:8001/c/1", "http://127.0.0.1:8001/c/1"),
    ] {
        let config = load(format!("kubeAPIServerOverride: '{written}'"));
        assert_eq!(config.api_servers, [url]);
    }
}

#[test]
fn a_password_in_the_api_server_is_not_repeated() {
    for password in ["hunter2", "hunter2,x"] {
        let message = refusal(format!(
            "kubeAPIServerOverride: https://admin:{password}@api.example"
        ));
        assert!(message.contains("password") && !message.contains("hunter2"));
    }
}

#[test]
fn several_servers_are_a_list_or_text_with_commas() {
    for written in [
        "a.example:6443,[fd5e::10]:6443",
        "a.example:6443 , https://[fd5e::10]:6443/,",
        "[a.example:6443, '[fd5e::10]:6443']",
        "\r\n  - a.example:6443\r\n  - https://[fd5e::10]:6443\r\n  - https://a.example:6443",
        "|\n  a.example:6443,\n  [fd5e::10]:6443\n",
    ] {
        let file = format!("kubeAPIServerOverride: {written}");
        assert_eq!(load(&file).api_servers, BOTH, "{written}");
        assert_eq!(of_controller(&file), BOTH, "{written}");
    }
    assert!(load("kubeAPIServerOverride: []").api_servers.is_empty());
}

#[test]
fn several_servers_reach_both_programs_through_helm() {
    for release in [
        render("kubeAPIServerOverride: [a.example:6443, '[fd5e::10]:6443']"),
        render_set("kubeAPIServerOverride={a.example:6443,[fd5e::10]:6443}"),
        render_set(r"kubeAPIServerOverride=a.example:6443\,[fd5e::10]:6443"),
    ] {
        assert_eq!(load(release.agent_config()).api_servers, BOTH);
        assert_eq!(of_controller(release.controller_config()), BOTH);
    }
}

#[test]
fn a_bad_server_among_several_is_named() {
    for (written, line, cause) in [
        ("a.example,b.example:0", 1, "\"b.example:0\" is not"),
        ("\n- a.example\n- b.example:0", 3, "\"b.example:0\" is not"),
        ("a.example:1 b.example:1", 1, "commas go between servers"),
        ("a.example;b.example", 1, "commas go between servers"),
        ("a.example,,b.example", 1, "empty entry"),
        ("','", 1, "empty entry"),
        ("{a.example, b.example}", 1, "but found a map"),
    ] {
        let start = format!("line {line}: kubeAPIServerOverride: ");
        assert_refused(format!("kubeAPIServerOverride: {written}"), &start, cause);
    }
}
