//! YAML as a tree that keeps lines, duplicate keys, and each scalar's text as it was written.

use std::collections::HashMap;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, ScanError, Tag};

use super::error::quoted;
use super::{ConfigError, encoding};

/// Far deeper than any key, and shallow enough to drop a tree by recursion.
const MAX_DEPTH: usize = 32;
const MAX_WEIGHT: usize = 4 * encoding::MAX_BYTES;

#[derive(Clone)]
pub struct Node {
    pub line: usize,
    /// Shared, so that an alias costs no copy.
    value: Rc<Value>,
    /// Values and bytes of text with aliases expanded: what it costs to read the node.
    weight: usize,
    depth: usize,
}

pub enum Value {
    /// Null, or blank text. As in Antrea, both mean the default.
    Unset,
    /// Without the spaces around it. Its key decides whether it is a number, a boolean or a name.
    Scalar(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn value(&self) -> &Value {
        &self.value
    }
}

/// A list or map whose end has not come yet.
struct Open {
    line: usize,
    anchor: usize,
    children: Vec<Node>,
}

/// The root of the one document that has content, if there is one.
pub fn parse(text: &str) -> Result<Option<Node>, ConfigError> {
    let mut root = None;
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Node> = HashMap::new();
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| syntax_error(text, &error))?;
        let line = span.start.line();
        if let Some(tag) = event.tag().filter(|tag| !tag.is_yaml_core_schema()) {
            let cause = format!("the YAML tag {} is not known", quoted(&tag.original()));
            return Err(ConfigError::at_line(line, cause));
        }
        let (node, anchor) = match event {
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                let children = Vec::new();
                open.push(Open {
                    line,
                    anchor,
                    children,
                });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(ended) = open.pop() else { continue };
                let anchor = ended.anchor;
                (close(ended, event == Event::MappingEnd)?, anchor)
            }
            Event::Scalar(text, style, anchor, tag) => {
                (scalar(line, &text, style, tag.as_deref()), anchor)
            }
            Event::Alias(anchor) => match anchors.get(&anchor).cloned() {
                Some(node) => (Node { line, ..node }, 0),
                None => return Err(ConfigError::at_line(line, "an alias refers to itself")),
            },
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, node.clone());
        }
        match open.last_mut() {
            Some(parent) => parent.children.push(node),
            None if matches!(node.value(), Value::Unset) => {}
            None if root.is_none() => root = Some(node),
            None => {
                return Err(ConfigError::at_line(
                    node.line,
                    "a second YAML document starts here; the config is a single one, \
                     with no \"---\" between its keys",
                ));
            }
        }
    }
    Ok(root)
}

fn scalar(line: usize, text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Node {
    let trimmed = text.trim();
    let null = match tag {
        Some(tag) => tag.is_yaml_core_schema_tag("null"),
        None => style == ScalarStyle::Plain && matches!(trimmed, "~" | "null" | "Null" | "NULL"),
    };
    let value = if null || trimmed.is_empty() {
        Value::Unset
    } else {
        Value::Scalar(trimmed.to_owned())
    };
    Node {
        line,
        value: Rc::new(value),
        weight: 1 + text.len(),
        depth: 0,
    }
}

fn close(Open { line, children, .. }: Open, is_map: bool) -> Result<Node, ConfigError> {
    let depth = 1 + children.iter().map(|node| node.depth).max().unwrap_or(0);
    let weight = children
        .iter()
        .fold(1, |sum, node| node.weight.saturating_add(sum));
    if depth > MAX_DEPTH {
        return Err(ConfigError::at_line(line, "values are nested too deeply"));
    }
    if weight > MAX_WEIGHT {
        return Err(ConfigError::at_line(
            line,
            "aliases expand to more than a config file can hold",
        ));
    }
    let value = if is_map {
        let mut nodes = children.into_iter();
        Value::Map(std::iter::from_fn(|| nodes.next().zip(nodes.next())).collect())
    } else {
        Value::List(children)
    };
    Ok(Node {
        line,
        value: Rc::new(value),
        weight,
        depth,
    })
}

fn syntax_error(text: &str, error: &ScanError) -> ConfigError {
    let line = error.marker().line();
    let content = text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
    let indent = &content[..content.len() - content.trim_start().len()];
    let cause = if indent.contains('\t') {
        "YAML is indented with spaces, not tabs".to_owned()
    } else if content.starts_with("```") {
        "a Markdown fence is not YAML; remove the line".to_owned()
    } else if content.contains(": [") && content.contains("]:") {
        "an address that starts with a bracket needs quotes around it".to_owned()
    } else {
        // The parser's words may hold a character of the file.
        format!(
            "not valid YAML: {}",
            error.info().replace(char::is_control, " ")
        )
    };
    match content.trim() {
        "" => ConfigError::at_line(line, cause),
        content => ConfigError::at_line(line, format!("{}: {cause}", quoted(content))),
    }
}
