//! Adds lines to a source file, at places that are found by a few of their words.
//!
//! Line numbers would fit any file, and a diff's context would copy the host's source. Here each
//! place must be found exactly once, or the patch does not fit.

use anyhow::{Result, bail};
use semver::{Version, VersionReq};
use serde::Deserialize;
use std::ops::Range;

/// One insertion. With neither `before` nor `after`, it goes at the end of the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    pub file: String,
    /// The versions that need it, if not all do.
    versions: Option<VersionReq>,
    /// Words on the first line of the item to search, if not the whole file.
    within: Option<String>,
    /// Words on the line that is to follow the insertion.
    before: Option<String>,
    /// Words on the line that is to precede it.
    after: Option<String>,
    insert: String,
}

impl Edit {
    pub fn is_for(&self, version: &Version) -> bool {
        self.versions.as_ref().is_none_or(|versions| versions.matches(version))
    }

    pub fn apply(&self, text: &str) -> Result<String> {
        let mut lines: Vec<&str> = text.lines().collect();
        let mut scope = 0..lines.len();
        if let Some(words) = &self.within {
            scope = item(&lines, find(&lines, scope, words)?);
        }
        let at = match (&self.before, &self.after, &self.within) {
            (Some(words), None, _) => find(&lines, scope, words)?,
            (None, Some(words), _) => find(&lines, scope, words)? + 1,
            (None, None, None) => lines.len(),
            _ => bail!("an edit takes one of `before` and `after`"),
        };
        lines.splice(at..at, self.insert.lines());
        Ok(lines.join("\n") + "\n")
    }
}

/// The one line in `scope` that has `words` and is not a comment.
fn find(lines: &[&str], scope: Range<usize>, words: &str) -> Result<usize> {
    let has_words = |&at: &usize| lines[at].contains(words) && !lines[at].trim().starts_with("//");
    match scope.clone().filter(has_words).collect::<Vec<_>>()[..] {
        [at] => Ok(at),
        ref found => {
            let (first, last, count) = (scope.start + 1, scope.end, found.len());
            bail!("`{words}` is on {count} of lines {first} to {last}, and should be on one")
        }
    }
}

/// The lines of the item that starts at `first`. As rustfmt lays it out, it ends at the next
/// closing brace that is indented no further.
fn item(lines: &[&str], first: usize) -> Range<usize> {
    let indent = |at: usize| lines[at].len() - lines[at].trim_start().len();
    let closes = |&at: &usize| lines[at].trim().starts_with('}') && indent(at) <= indent(first);
    first..(first..lines.len()).find(closes).map_or(lines.len(), |last| last + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "fn one() {\n    // step\n    step();\n}\nfn two() {\n    step();\n}\n";

    fn apply(place: &str) -> Result<String, String> {
        let edit = format!("file = 'f'\ninsert = 'NEW'\n{place}");
        toml_edit::de::from_str::<Edit>(&edit).unwrap().apply(TEXT).map_err(|e| e.to_string())
    }

    #[test]
    fn a_place_is_found_within_its_item() {
        let line = |place| apply(place).unwrap().lines().position(|line| line == "NEW");
        assert_eq!(line("within = 'fn one'\nbefore = 'step'"), Some(2));
        assert_eq!(line("within = 'fn two'\nafter = 'step'"), Some(6));
        assert_eq!(line(""), Some(7));
    }

    #[test]
    fn a_missing_or_ambiguous_place_is_an_error() {
        for (place, cause) in [
            ("after = 'step'", "`step` is on 2 of lines 1 to 7"),
            ("within = 'fn three'\nafter = 'step'", "`fn three` is on 0 of"),
            ("within = 'fn one'\nafter = 'two'", "`two` is on 0 of lines 1 to 4"),
        ] {
            assert!(apply(place).unwrap_err().contains(cause), "{:?}", apply(place));
        }
    }
}
