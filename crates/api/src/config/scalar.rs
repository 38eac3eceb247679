//! Readers for single values. Each takes the text of a scalar, quoted or not, and its error is the
//! cause to show after the key.

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use seine_model::policy::PortRange;
use seine_model::{InterfaceName, Mtu};

use super::SkipService;
use super::error::{clip, quoted};

pub type Parsed<T> = Result<T, String>;

fn is_not(text: &str, expected: impl Display) -> String {
    format!("{} is not {expected}", quoted(text))
}

/// Antrea reads YAML 1.1, which has more words for true and false than 1.2.
pub fn boolean(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "y" | "on" => Ok(true),
        "false" | "no" | "n" | "off" => Ok(false),
        _ => Err(is_not(text, "true or false")),
    }
}

pub fn number<T>(text: &str, range: RangeInclusive<T>) -> Parsed<T>
where
    T: TryFrom<u64> + PartialOrd + Display,
{
    let digits = text.strip_suffix(".0").unwrap_or(text).replace('_', "");
    let digits = digits.strip_prefix('+').unwrap_or(&digits);
    let value = digits.parse::<u64>().ok();
    if value.is_some_and(|value| value > 7) && digits.starts_with('0') {
        return Err(format!(
            "{} could be octal or decimal; write it without the leading zero",
            quoted(text)
        ));
    }
    value
        .and_then(|value| T::try_from(value).ok())
        .filter(|value| range.contains(value))
        .ok_or_else(|| {
            let (min, max) = (range.start(), range.end());
            is_not(text, format_args!("a whole number from {min} to {max}"))
        })
}

/// `None` for 0, which asks for the default.
pub fn port(text: &str) -> Parsed<Option<u16>> {
    Ok(Some(number(text, 0..=u16::MAX)?).filter(|port| *port != 0))
}

pub fn port_range(text: &str) -> Parsed<PortRange> {
    let is_digits = |end: &str| !end.is_empty() && end.bytes().all(|b| b.is_ascii_digit());
    // Word processors turn the hyphen between two numbers into an en dash.
    let (first, last) = text
        .split_once(['-', '–'])
        .map(|(first, last)| (first.trim(), last.trim()))
        .filter(|(first, last)| is_digits(first) && is_digits(last))
        .ok_or_else(|| is_not(text, "a range of ports as FIRST-LAST, such as 61000-62000"))?;
    let port = |end: &str| {
        let port = end.parse::<u16>().ok().filter(|port| *port != 0);
        port.ok_or_else(|| format!("{} is out of bounds: a port is 1 to 65535", quoted(text)))
    };
    let (first, last) = (port(first)?, port(last)?);
    PortRange::new(first.into(), last.into())
        .map_err(|_| format!("{} is reversed; write {last}-{first}", quoted(text)))
}

pub fn bind_address(text: &str) -> Parsed<SocketAddr> {
    let address = text.parse::<SocketAddr>().ok();
    address
        .filter(|address| address.port() != 0)
        .ok_or_else(|| {
            is_not(
                text,
                "IP:PORT, such as 0.0.0.0:10256 or \"[::]:10256\" (a port is 1 to 65535)",
            )
        })
}

/// `None` for 0, whose meaning is the key's to say.
pub fn positive(text: &str, max: u32) -> Parsed<Option<u32>> {
    Ok(Some(number(text, 0..=max)?).filter(|count| *count != 0))
}

/// `None` for 0, which asks for detection.
pub fn mtu(text: &str) -> Parsed<Option<Mtu>> {
    match number(text, 0..=u32::from(u16::MAX))? {
        0 => Ok(None),
        bytes => Mtu::try_from(bytes)
            .map(Some)
            .map_err(|error| error.to_string()),
    }
}

/// The entry of `names` that `text` spells, in any case.
pub fn mode(text: &str, names: &[&'static str]) -> Parsed<&'static str> {
    let found = names.iter().find(|name| name.eq_ignore_ascii_case(text));
    found.copied().ok_or_else(|| none_of(text, names))
}

pub fn none_of(text: &str, names: &[&str]) -> String {
    is_not(text, format_args!("one of {}", names.join(", ")))
}

pub fn interface(text: &str) -> Parsed<InterfaceName> {
    // What is clipped is still too long to be a name.
    let name = clip(text).parse::<InterfaceName>();
    name.map_err(|error| error.to_string())
}

pub fn cidr(text: &str) -> Parsed<IpNet> {
    crate::cidr::parse(text).ok_or_else(|| is_not(text, "a CIDR, such as 192.168.0.0/24"))
}

pub fn cidr_v4(text: &str) -> Parsed<Ipv4Net> {
    match cidr(text) {
        Ok(IpNet::V4(net)) => Ok(net),
        _ => Err(is_not(text, "an IPv4 CIDR, such as 10.96.0.0/12")),
    }
}

pub fn cidr_v6(text: &str) -> Parsed<Ipv6Net> {
    match cidr(text) {
        Ok(IpNet::V6(net)) => Ok(net),
        _ => Err(is_not(text, "an IPv6 CIDR, such as fd00:10:96::/112")),
    }
}

pub fn idle_timeout(text: &str) -> Parsed<Duration> {
    duration(text, 1, 30 * 24)
}

pub fn duration(text: &str, min_seconds: u64, max_hours: u64) -> Parsed<Duration> {
    let allowed = Duration::from_secs(min_seconds)..=Duration::from_hours(max_hours);
    match go_duration(text) {
        Some(duration) if allowed.contains(&duration) => Ok(duration),
        Some(_) => Err(is_not(
            text,
            format_args!("between {min_seconds}s and {max_hours}h"),
        )),
        None => Err(is_not(
            text,
            "a duration in h, m, s or ms, such as 90s or 1h30m",
        )),
    }
}

/// The form of Go's `time.ParseDuration`, which Kubernetes users know.
fn go_duration(mut text: &str) -> Option<Duration> {
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = Duration::ZERO;
    while !text.is_empty() {
        let (count, rest) = text.split_at(text.find(|c| !numeric(c))?);
        let (unit, rest) = rest.split_at(rest.find(numeric).unwrap_or(rest.len()));
        let nanoseconds = match unit {
            "ns" => 1.0,
            "us" | "µs" | "μs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return None,
        } * count.parse::<f64>().ok()?;
        total = total.saturating_add(Duration::from_nanos(nanoseconds.round() as u64));
        text = rest;
    }
    Some(total)
}

/// Adds the servers that `text` names, with commas between them, to those in `urls`.
pub fn api_servers(urls: &mut Vec<String>, text: &str) -> Parsed<()> {
    if text.contains('@') {
        // The text is not shown, since it may hold a password.
        return Err("a URL with a user name or password is not accepted".to_owned());
    }
    for server in text.strip_suffix(',').unwrap_or(text).split(',') {
        let url = match server.trim() {
            "" => return Err(format!("{} has an empty entry", quoted(text))),
            server => api_server(server)?,
        };
        if !urls.contains(&url) {
            urls.push(url);
        }
    }
    Ok(())
}

/// A URL from a host, a host and port, or a URL.
fn api_server(text: &str) -> Parsed<String> {
    if let Ok(address) = text.parse::<Ipv6Addr>() {
        return Ok(format!("https://[{address}]"));
    }
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
    let scheme = scheme.to_ascii_lowercase();
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, Some(port)),
        _ => (authority, None),
    };
    let is_port = |port: &str| {
        port.bytes().all(|b| b.is_ascii_digit()) && port.parse::<u16>().is_ok_and(|port| port != 0)
    };
    let is_path = |c: char| c.is_ascii_alphanumeric() || "/-._~%:".contains(c);
    if matches!(scheme.as_str(), "https" | "http")
        && is_host(host)
        && port.is_none_or(is_port)
        && path.chars().all(is_path)
    {
        Ok(format!(
            "{scheme}://{authority}{}",
            path.trim_end_matches('/')
        ))
    } else {
        Err(is_not(
            text,
            "a host, HOST:PORT or https://HOST:PORT (a port is 1 to 65535; \
             an IPv6 address before it goes in brackets; commas go between servers)",
        ))
    }
}

fn is_host(host: &str) -> bool {
    if let Some(inner) = host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
        inner.parse::<Ipv6Addr>().is_ok()
    } else if host.chars().all(|c| c.is_ascii_digit() || c == '.') {
        host.parse::<Ipv4Addr>().is_ok()
    } else {
        let name = host.strip_suffix('.').unwrap_or(host);
        name.len() <= 253 && name.split('.').all(|part| is_word(part, "-_"))
    }
}

/// The form of Kubernetes names: 1 to 63 letters and digits, with `inner` characters between them.
fn is_word(text: &str, inner: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || inner.contains(c))
}

pub fn label_value(text: &str) -> Parsed<String> {
    if is_word(text, "-_.") {
        Ok(text.to_owned())
    } else {
        Err(is_not(
            text,
            "a label value: up to 63 letters and digits, with '-', '_' or '.' between them",
        ))
    }
}

pub fn skip_service(text: &str) -> Parsed<SkipService> {
    if let Ok(address) = text.parse() {
        return Ok(SkipService::ClusterIp(address));
    }
    let is_name = |name: &str| is_word(name, "-") && !name.contains(char::is_uppercase);
    match text.split_once('/') {
        Some((namespace, name)) if is_name(namespace) && is_name(name) => Ok(SkipService::Name {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        }),
        _ => Err(is_not(
            text,
            "a ClusterIP or NAMESPACE/NAME, such as kube-system/kube-dns",
        )),
    }
}
