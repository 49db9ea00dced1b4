//! Text for people: a page of a given width, and amounts in words.

use textwrap::{Options, WordSplitter};

pub struct Page {
    pub text: String,
    pub width: usize,
}

impl Page {
    pub fn new(width: usize) -> Self {
        Self {
            text: String::new(),
            width,
        }
    }

    pub fn line(&mut self, line: &str) {
        self.text += line.trim_end();
        self.text.push('\n');
    }

    /// An empty line, except at the top.
    pub fn gap(&mut self) {
        if !self.text.is_empty() {
            self.line("");
        }
    }

    pub fn paragraph(&mut self, indent: &str, text: &str) {
        self.hanging(indent, indent, text);
    }

    /// A paragraph whose first line starts with `label`, and the others with `indent`.
    pub fn hanging(&mut self, label: &str, indent: &str, text: &str) {
        let options = Options::new(self.width).break_words(false);
        let options = options.word_splitter(WordSplitter::NoHyphenation);
        let options = options.initial_indent(label).subsequent_indent(indent);
        self.line(&textwrap::fill(text, options));
    }

    /// `alignments` has a `<` or a `>` for each column.
    pub fn table(&mut self, indent: &str, alignments: &str, rows: &[Vec<String>]) {
        let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..alignments.len()).filter_map(widest).collect();
        for row in rows {
            let cells = row.iter().zip(&widths).zip(alignments.chars());
            let cells = cells.map(|((cell, &width), alignment)| match alignment {
                '<' => format!("{cell:<width$}"),
                _ => format!("{cell:>width$}"),
            });
            self.line(&format!("{indent}{}", cells.collect::<Vec<_>>().join("  ")));
        }
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{count} {noun}{ending}")
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).display().si().to_string()
}

/// The share of `part` in `part + rest`. It is 0% or 100% only if that is exact.
pub fn share(part: u64, rest: u64) -> String {
    match (part, rest) {
        (0, 0) => "-".into(),
        (0, _) => "0%".into(),
        (_, 0) => "100%".into(),
        _ => {
            let percent = 100.0 * part as f64 / (part as f64 + rest as f64);
            format!("{:.1}%", percent.clamp(0.1, 99.9))
        }
    }
}
