//! Policy.

use seine_model::RowKey;

use crate::render::{Rendered, Renderer, Site};

#[derive(Default)]
pub struct Policy;

impl Renderer for Policy {
    fn render(&mut self, _site: Site<'_>, _rows: &[RowKey]) -> Rendered {
        Rendered::default()
    }

    fn render_all(&mut self, _site: Site<'_>) -> Rendered {
        Rendered::default()
    }
}

/// The flows that depend on no row. They are written with the Node's.
pub fn fixed(_datapath: crate::DatapathType) -> Vec<crate::openflow::Flow> {
    Vec::new()
}
