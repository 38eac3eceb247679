//! The real `seine-cni`, as a runtime calls it, in every case that needs no agent.
//!
//! Making a network namespace needs root.

#![cfg(test)]

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;

use nix::sched::{CloneFlags, unshare};
use seine_api::cni::{MAX_CONFIG, Reply, Request};
use serde_json::{Value, json};
use tempfile::TempDir;

const PLUGIN: &str = env!("CARGO_BIN_EXE_seine-cni");

/// A valid call, to a socket of its own on which nothing listens.
struct Call {
    command: Command,
    config: Value,
    folder: TempDir,
    _netns: File,
}

impl Call {
    fn new(verb: &str) -> Self {
        let netns = thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let netns = netns.join().unwrap();
        let path = format!("/proc/{}/fd/{}", std::process::id(), netns.as_raw_fd());
        let mut command = Command::new(PLUGIN);
        command.env_clear().stdout(Stdio::piped()).envs([
            ("CNI_COMMAND", verb),
            ("CNI_CONTAINERID", "c1"),
            ("CNI_IFNAME", "eth0"),
            ("CNI_NETNS", &path),
        ]);
        let folder = TempDir::new().unwrap();
        let config = json!({
            "cniVersion": "1.1.0",
            "name": "seine",
            "type": "seine-cni",
            "socket": folder.path().join("cni.sock"),
            "prevResult": {},
            "cni.dev/valid-attachments": [],
        });
        Self {
            command,
            config,
            folder,
            _netns: netns,
        }
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join("cni.sock")
    }

    fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    fn key(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config[key] = value.into();
        self
    }

    fn start_with(&mut self, input: &[u8]) -> Child {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input).unwrap();
        file.rewind().unwrap();
        self.command.stdin(file).spawn().unwrap()
    }

    fn start(&mut self) -> Child {
        self.start_with(self.config.to_string().as_bytes())
    }

    #[track_caller]
    fn fails(mut self, code: u32, naming: &str) -> Value {
        failure(self.start(), code, naming)
    }
}

#[track_caller]
fn success(plugin: Child) -> String {
    let output = plugin.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn failure(plugin: Child, code: u32, naming: &str) -> Value {
    let output = plugin.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    let error: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(error["code"], code, "{error}");
    assert!(error["msg"].as_str().unwrap().contains(naming), "{error}");
    error
}

#[test]
fn the_plugin_needs_no_dynamic_loader() {
    const PT_LOAD: usize = 1;
    const PT_INTERP: usize = 3;
    let elf = fs::read(PLUGIN).unwrap();
    assert_eq!(&elf[..6], b"\x7fELF\x02\x01", "64-bit, little-endian");
    let number = |at: usize, size: usize| {
        let bytes = elf[at..at + size].iter().rev();
        bytes.fold(0, |number, byte| number << 8 | usize::from(*byte))
    };
    let (table, size, count) = (number(0x20, 8), number(0x36, 2), number(0x38, 2));
    let segments: Vec<_> = (0..count).map(|n| number(table + n * size, 4)).collect();
    assert!(segments.contains(&PT_LOAD));
    assert!(!segments.contains(&PT_INTERP));
}

#[test]
fn version_echoes_the_callers_and_lists_ours() {
    for (input, echoed) in [(r#"{"cniVersion": "0.2.0"}"#, "0.2.0"), ("", "1.1.0")] {
        let output = success(Call::new("VERSION").start_with(input.as_bytes()));
        assert_eq!(
            serde_json::from_str::<Value>(&output).unwrap(),
            json!({
                "cniVersion": echoed,
                "supportedVersions": ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"],
            })
        );
    }
}

#[test]
fn a_version_that_we_or_the_command_lack_is_code_1() {
    for (verb, version) in [
        ("ADD", "0.2.0"),
        ("DEL", "2.0.0"),
        ("CHECK", "0.3.1"),
        ("GC", "1.0.0"),
        ("STATUS", "1.0.0"),
    ] {
        let error = Call::new(verb).key("cniVersion", version).fails(1, version);
        assert_eq!(error["cniVersion"], version);
    }
}

#[test]
fn another_address_manager_is_code_2() {
    let call = Call::new("ADD").key("ipam", json!({"type": "dhcp"}));
    call.fails(2, r#""ipam": {"type":"dhcp"}"#);
}

#[test]
fn a_namespace_that_is_gone_is_code_3() {
    for verb in ["ADD", "CHECK"] {
        let call = Call::new(verb);
        let gone = call.folder.path().join("gone");
        call.env("CNI_NETNS", gone.to_str().unwrap())
            .fails(3, "gone");
    }
}

#[test]
fn a_bad_variable_is_code_4_and_is_named() {
    for (name, value) in [
        ("CNI_COMMAND", ""),
        ("CNI_COMMAND", "add"),
        ("CNI_CONTAINERID", "../c1"),
        ("CNI_IFNAME", "sixteen-letters-"),
        ("CNI_ARGS", "K8S_POD_NAME"),
        ("CNI_NETNS", PLUGIN),
        ("CNI_NETNS", "/proc/self/ns/uts"),
        ("CNI_NETNS", "/proc/self/ns/net"),
    ] {
        Call::new("ADD").env(name, value).fails(4, name);
    }
    let call = Call::new("ADD").env("CNI_IFNAME", "").env("CNI_NETNS", "");
    call.fails(4, "CNI_IFNAME, CNI_NETNS");
}

#[test]
fn unreadable_input_is_code_5() {
    let mut call = Call::new("ADD");
    let folder = File::open(call.folder.path()).unwrap();
    failure(call.command.stdin(folder).spawn().unwrap(), 5, "read");
}

#[test]
fn input_that_is_not_a_config_is_code_6() {
    for input in [&b""[..], b"{", b"[]", b"\xff", &[b'['; 100_000]] {
        failure(Call::new("ADD").start_with(input), 6, "decode");
    }
    Call::new("ADD").key("prevResult", 1).fails(6, "prevResult");
}

#[test]
fn an_invalid_config_is_code_7() {
    Call::new("ADD").key("name", "").fails(7, "name");
    Call::new("DEL").key("socket", "here").fails(7, "socket");
    let check = Call::new("CHECK").key("prevResult", Value::Null);
    check.fails(7, "prevResult");
    let huge = Call::new("ADD").key("padding", " ".repeat(MAX_CONFIG));
    huge.fails(7, "larger");
}

#[test]
fn without_an_agent_status_is_code_50_and_the_rest_code_11() {
    let cases = [
        ("ADD", 11),
        ("DEL", 11),
        ("CHECK", 11),
        ("GC", 11),
        ("STATUS", 50),
    ];
    // Together, since each waits for the agent before it gives up.
    thread::scope(|scope| {
        for (verb, code) in cases {
            scope.spawn(move || {
                let error = Call::new(verb).fails(code, "agent is not running");
                assert!(error["details"].as_str().unwrap().contains("cni.sock"));
            });
        }
    });
}

#[test]
fn gc_without_a_list_succeeds_and_asks_nobody() {
    let mut call = Call::new("GC").key("cni.dev/valid-attachments", Value::Null);
    assert_eq!(success(call.start()), "");
}

/// Takes one request, and hangs up after `reply` or, like an agent that is killed, without one.
fn take_request(listener: UnixListener, reply: Option<Reply>) -> Request {
    let (mut stream, _) = listener.accept().unwrap();
    drop(listener);
    let mut line = Vec::new();
    let mut reader = BufReader::new(&stream);
    reader.read_until(b'\n', &mut line).unwrap();
    if let Some(reply) = reply {
        stream.write_all(&reply.encode()).unwrap();
    }
    Request::decode(&line).unwrap()
}

#[test]
fn del_and_status_outlast_an_agent_that_dies_and_comes_back() {
    for verb in ["DEL", "STATUS"] {
        let mut call = Call::new(verb);
        let plugin = call.start();
        let first = take_request(UnixListener::bind(call.socket()).unwrap(), None);
        fs::remove_file(call.socket()).unwrap();
        let restarted = UnixListener::bind(call.socket()).unwrap();
        assert_eq!(take_request(restarted, Some(Reply::Done)), first);
        assert_eq!(success(plugin), "");
    }
}

#[test]
fn an_add_that_the_agent_may_have_done_is_not_repeated() {
    let mut call = Call::new("ADD");
    let plugin = call.start();
    take_request(UnixListener::bind(call.socket()).unwrap(), None);
    failure(plugin, 11, "stopped during ADD");
}
