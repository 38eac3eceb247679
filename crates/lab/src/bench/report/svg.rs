//! Draws a report as bars, each figure on a scale of its own that starts at zero.

use super::Report;
use super::figure::{Figure, Row};

const WIDTH: u32 = 860;
const LINE: u32 = 19;
const MARGIN: f64 = 14.0;
const BARS_FROM: f64 = 270.0;
const LONGEST_BAR: f64 = 300.0;
const VALUES_FROM: f64 = 585.0;
const VERDICTS_FROM: f64 = 700.0;

impl Report {
    pub fn to_svg(&self) -> String {
        let mut page = Page::default();
        for line in self.heading() {
            page.next_line();
            page.text(MARGIN, "", &line);
        }
        self.figures.iter().for_each(|figure| page.figure(figure));
        let (body, height) = (page.body, page.baseline + LINE);
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="13">
<style>.title{{font-weight:bold}} .seine{{fill:#1f6fb2}} .peer{{fill:#b4bcc4}} path{{stroke:#000}}</style>
<rect width="100%" height="100%" fill="#fff"/>{body}
</svg>
"##
        )
    }
}

#[derive(Default)]
struct Page {
    body: String,
    baseline: u32,
}

impl Page {
    fn figure(&mut self, figure: &Figure) {
        self.baseline += LINE / 2;
        self.next_line();
        self.text(
            MARGIN,
            "title",
            &format!("{} ({})", figure.title, figure.unit),
        );
        let ends = figure.measured.iter().map(|row| row.series.percentile(75));
        let scale = LONGEST_BAR / ends.fold(1e-9, f64::max);
        for row in &figure.measured {
            self.row(row);
            self.bar(
                row,
                scale,
                !figure.measured.iter().any(is_seine) || is_seine(row),
            );
        }
        figure.ratios.iter().for_each(|row| self.row(row));
    }

    fn row(&mut self, row: &Row) {
        self.next_line();
        self.text(2.0 * MARGIN, "", &row.name);
        self.text(VALUES_FROM, "", &row.value());
        self.text(VERDICTS_FROM, "", &row.verdict());
    }

    /// With a line over the middle half of the rounds.
    fn bar(&mut self, row: &Row, scale: f64, seine: bool) {
        let class = if seine { "seine" } else { "peer" };
        let (top, middle, width) = (
            self.baseline - 11,
            self.baseline - 5,
            row.series.median * scale,
        );
        let [from, to] = [25, 75].map(|percent| BARS_FROM + row.series.percentile(percent) * scale);
        self.body += &format!(
            r#"<rect class="{class}" x="{BARS_FROM}" y="{top}" width="{width:.1}" height="13"/><path d="M{from:.1} {middle}.5H{to:.1}"/>"#
        );
    }

    fn next_line(&mut self) {
        self.baseline += LINE;
        self.body.push('\n');
    }

    fn text(&mut self, x: f64, class: &str, text: &str) {
        if !text.is_empty() {
            let text = text
                .replace('&', "&amp;")
                .replace('<', "&lt;")
                .replace('>', "&gt;");
            let y = self.baseline;
            self.body += &format!(r#"<text class="{class}" x="{x}" y="{y}">{text}</text>"#);
        }
    }
}

fn is_seine(row: &Row) -> bool {
    row.name.starts_with("Seine")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::series::Series;

    #[test]
    fn bars_read_back_from_json_keep_their_proportions_and_names_stay_text() {
        let figure = Figure::new("Rate", "Hz")
            .with("Seine", Series::of(&[4.0]), None)
            .with("<peer> & co", Series::of(&[1.0]), None);
        let json = serde_json::to_string(&Report::new(None, vec![figure], "").unwrap()).unwrap();
        let svg = serde_json::from_str::<Report>(&json).unwrap().to_svg();
        for part in [
            r#"width="300.0""#,
            r#"width="75.0""#,
            ">&lt;peer&gt; &amp; co<",
        ] {
            assert!(svg.contains(part), "{part}: {svg}");
        }
    }
}
