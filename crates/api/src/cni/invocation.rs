//! Turns a runtime's environment variables and network config into one validated action.
//!
//! Each command reads only what it needs. Above all, whatever made an ADD fail must not also fail
//! the DEL that follows, or the runtime could never remove the sandbox.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use seine_model::{HostPort, InterfaceName};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::attachment::check_identifier;
use super::port_mappings::RuntimeConfig;
use super::{AddResult, Attachment, Code, ContainerId, Error, PodIdentity, SOCKET, Version};

/// Bytes in a network config: room for a GC that lists ten thousand attachments.
pub const MAX_CONFIG: usize = 1 << 20;

type Environment<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// The commands that take a network config, which is all but VERSION.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Add,
    Del,
    Check,
    Gc,
    Status,
}

impl Command {
    /// Reads `CNI_COMMAND`. `None` is VERSION.
    pub fn from_environment(environment: Environment<'_>) -> Result<Option<Self>, Error> {
        let name = required(environment, "CNI_COMMAND")?;
        let all = [Self::Add, Self::Del, Self::Check, Self::Gc, Self::Status];
        match all.into_iter().find(|command| command.name() == name) {
            None if name != "VERSION" => Err(invalid("CNI_COMMAND").because(format!(
                "{name:?} is not ADD, DEL, CHECK, GC, STATUS or VERSION"
            ))),
            command => Ok(command),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Add => "ADD",
            Self::Del => "DEL",
            Self::Check => "CHECK",
            Self::Gc => "GC",
            Self::Status => "STATUS",
        }
    }

    fn since(self) -> Version {
        match self {
            Self::Add | Self::Del => Version::V0_3_0,
            Self::Check => Version::V0_4_0,
            Self::Gc | Self::Status => Version::V1_1_0,
        }
    }

    /// GC is also given `CNI_PATH`, but Seine runs no other plugin and does not insist on it.
    fn variables(self) -> &'static [&'static str] {
        match self {
            Self::Add | Self::Check => &["CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS"],
            Self::Del => &["CNI_CONTAINERID", "CNI_IFNAME"],
            Self::Gc | Self::Status => &[],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invocation {
    pub version: Version,
    pub network: String,
    pub socket: PathBuf,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Add {
        attachment: Attachment,
        netns: String,
        pod: Option<PodIdentity>,
        host_ports: Vec<HostPort>,
        previous: AddResult,
    },
    Del(Attachment),
    Check {
        attachment: Attachment,
        netns: String,
        addresses: Vec<IpAddr>,
        host_ports: Vec<HostPort>,
    },
    Gc(Vec<Attachment>),
    Status,
    /// A GC without a list, or a DEL of an interface that no ADD can have made.
    Nothing,
}

impl Invocation {
    pub fn parse(
        command: Command,
        environment: Environment<'_>,
        config: &[u8],
    ) -> Result<Self, Error> {
        let mut missing = command.variables().to_vec();
        missing.retain(|name| environment(name).is_none_or(|value| value.is_empty()));
        if !missing.is_empty() {
            return Err(not_set(&missing.join(", ")));
        }

        let config = Config::parse(config)?;
        let version = config.get::<String>("cniVersion")?.unwrap_or_default();
        let version: Version = version.parse()?;
        if version < command.since() {
            let (name, since) = (command.name(), command.since());
            return Err(Error::new(
                Code::INCOMPATIBLE_VERSION,
                format!("{name} needs cniVersion {since} or later, not {version}"),
            ));
        }
        let network = config.get::<String>("name")?.unwrap_or_default();
        check_identifier(&network).map_err(|reason| invalid_key("name").because(reason))?;

        let action = match command {
            Command::Add => add(environment, &config)?,
            Command::Del => del(environment)?,
            Command::Check => check(environment, &config)?,
            Command::Gc => gc(&config)?,
            Command::Status => Action::Status,
        };
        Ok(Self {
            version,
            network,
            socket: config.socket()?,
            action,
        })
    }
}

fn add(environment: Environment<'_>, config: &Config) -> Result<Action, Error> {
    let ipam = config.get::<Map<String, Value>>("ipam")?;
    if let Some(ipam) = ipam.filter(|ipam| !ipam.is_empty()) {
        let msg = format!("unsupported field \"ipam\": {}", Value::from(ipam));
        return Err(Error::new(Code::UNSUPPORTED_FIELD, msg)
            .because("Seine takes addresses from the Node's Pod CIDRs"));
    }
    Ok(Action::Add {
        attachment: attachment(environment)?,
        netns: required(environment, "CNI_NETNS")?,
        pod: pod(environment)?,
        host_ports: config.host_ports()?,
        previous: config.get("prevResult")?.unwrap_or_default(),
    })
}

fn del(environment: Environment<'_>) -> Result<Action, Error> {
    container(environment)?;
    let name = required(environment, "CNI_IFNAME")?;
    let kernel_allows = name.len() <= 15
        && !matches!(name.as_str(), "." | "..")
        && !name.contains(|c: char| c.is_whitespace() || matches!(c, '/' | ':'));
    match attachment(environment) {
        Err(_) if kernel_allows => Ok(Action::Nothing),
        attachment => attachment.map(Action::Del),
    }
}

fn check(environment: Environment<'_>, config: &Config) -> Result<Action, Error> {
    let attachment = attachment(environment)?;
    let previous: AddResult = config
        .get("prevResult")?
        .ok_or_else(|| invalid_key("prevResult").because("CHECK needs the result of ADD"))?;
    Ok(Action::Check {
        addresses: previous.addresses_of(&attachment.interface),
        host_ports: config.host_ports()?,
        netns: required(environment, "CNI_NETNS")?,
        attachment,
    })
}

fn gc(config: &Config) -> Result<Action, Error> {
    #[derive(Deserialize)]
    struct Listed {
        #[serde(rename = "containerID")]
        container: String,
        ifname: String,
    }
    let listed = match config.get::<Vec<Listed>>("cni.dev/valid-attachments")? {
        // An earlier name, which some runtimes still send.
        None => config.get("cni.dev/attachments")?,
        listed => listed,
    };
    let Some(listed) = listed else {
        return Ok(Action::Nothing);
    };
    // An entry that ADD would refuse protects nothing of ours.
    let valid = listed.into_iter().filter_map(|entry| {
        Some(Attachment {
            container: entry.container.try_into().ok()?,
            interface: entry.ifname.try_into().ok()?,
        })
    });
    Ok(Action::Gc(valid.collect()))
}

fn container(environment: Environment<'_>) -> Result<ContainerId, Error> {
    ContainerId::try_from(required(environment, "CNI_CONTAINERID")?)
        .map_err(|reason| invalid("CNI_CONTAINERID").because(reason))
}

fn attachment(environment: Environment<'_>) -> Result<Attachment, Error> {
    Ok(Attachment {
        container: container(environment)?,
        interface: InterfaceName::try_from(required(environment, "CNI_IFNAME")?)
            .map_err(|reason| invalid("CNI_IFNAME").because(reason))?,
    })
}

fn pod(environment: Environment<'_>) -> Result<Option<PodIdentity>, Error> {
    /// The longest name that Kubernetes gives an object.
    const LONGEST: usize = 253;
    let refuse = |reason: String| invalid("CNI_ARGS").because(reason);

    let arguments = optional(environment, "CNI_ARGS")?.unwrap_or_default();
    let (mut namespace, mut name, mut uid) = (None, None, None);
    for pair in arguments.split(';').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair
            .split_once('=')
            .ok_or_else(|| refuse(format!("{pair:?} is not KEY=VALUE")))?;
        let field = match key {
            "K8S_POD_NAMESPACE" => &mut namespace,
            "K8S_POD_NAME" => &mut name,
            "K8S_POD_UID" => &mut uid,
            _ => continue,
        };
        if value.len() > LONGEST {
            return Err(refuse(format!("{key} is longer than {LONGEST} bytes")));
        }
        *field = (!value.is_empty()).then(|| value.to_owned());
    }
    Ok(namespace.zip(name).map(|(namespace, name)| PodIdentity {
        namespace,
        name,
        uid,
    }))
}

fn optional(environment: Environment<'_>, name: &str) -> Result<Option<String>, Error> {
    let value = environment(name).filter(|value| !value.is_empty());
    let text = value.map(OsString::into_string).transpose();
    text.map_err(|value| invalid(name).because(format!("{value:?} is not UTF-8")))
}

fn required(environment: Environment<'_>, name: &str) -> Result<String, Error> {
    optional(environment, name)?.ok_or_else(|| not_set(name))
}

fn not_set(variables: &str) -> Error {
    Error::new(Code::INVALID_ENVIRONMENT, format!("missing {variables}"))
}

fn invalid(variable: &str) -> Error {
    Error::new(Code::INVALID_ENVIRONMENT, format!("invalid {variable}"))
}

fn invalid_key(key: &str) -> Error {
    let msg = format!("invalid {key:?} in the network config");
    Error::new(Code::INVALID_CONFIG, msg)
}

struct Config(Map<String, Value>);

impl Config {
    fn parse(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() > MAX_CONFIG {
            let msg = format!("the network config is larger than {MAX_CONFIG} bytes");
            return Err(Error::new(Code::INVALID_CONFIG, msg));
        }
        serde_json::from_slice(bytes).map(Self).map_err(|error| {
            Error::new(Code::UNDECODABLE, "cannot decode the network config").because(error)
        })
    }

    /// `null` counts as absent: it is how Go writes what is not set.
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        Option::deserialize(self.0.get(key).unwrap_or(&Value::Null)).map_err(|error| {
            let msg = format!("cannot decode {key:?} in the network config");
            Error::new(Code::UNDECODABLE, msg).because(error)
        })
    }

    fn host_ports(&self) -> Result<Vec<HostPort>, Error> {
        let runtime: RuntimeConfig = self.get("runtimeConfig")?.unwrap_or_default();
        let ports = runtime.host_ports();
        ports.map_err(|reason| invalid_key("runtimeConfig.portMappings").because(reason))
    }

    fn socket(&self) -> Result<PathBuf, Error> {
        /// What `sockaddr_un` has room for.
        const LONGEST: usize = 107;
        let path = self.get::<String>("socket")?;
        let path = path.as_deref().unwrap_or(SOCKET);
        if !path.starts_with('/') || path.len() > LONGEST || path.contains('\0') {
            return Err(invalid_key("socket").because(format!(
                "{path:?} is not an absolute path of at most {LONGEST} bytes"
            )));
        }
        Ok(path.into())
    }
}
