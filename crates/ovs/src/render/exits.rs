//! The Pods' exits.

use seine_model::RowKey;

use crate::render::{Rendered, Renderer, Site};

#[derive(Default)]
pub struct Exits;

impl Renderer for Exits {
    fn render(&mut self, _site: Site<'_>, _rows: &[RowKey]) -> Rendered {
        Rendered::default()
    }

    fn render_all(&mut self, _site: Site<'_>) -> Rendered {
        Rendered::default()
    }
}
