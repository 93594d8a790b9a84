//! From a [`Case`] back to text.

use super::scan::{Comment, scan};
use super::{Case, CaseFunction};
use cranelift_codegen::ir::{Function, Value};

impl Case {
    /// The file with `functions` in place of its own. The text between functions and the directives
    /// inside them stay, so the result is a case too. `expect:` lines go, since they describe what
    /// the optimizer does to the old functions.
    pub fn print(&self, functions: &[Function]) -> String {
        let mut out = String::new();
        let mut comments = scan(&self.text).comments.into_iter().peekable();
        let mut at = 0;
        for next in self.functions.iter().zip(functions).map(Some).chain([None]) {
            let stop = next.map_or(self.text.len(), |(old, _)| old.span.start);
            while let Some(comment) = comments.next_if(|comment| comment.offset < stop) {
                out += &self.text[at..comment.offset];
                at = comment.offset + comment.text.len();
                match carry_over(&comment, next) {
                    Some(text) => out += &text,
                    None => {
                        out.truncate(out.trim_end_matches([' ', '\t']).len());
                        at = stop.min(at + 1);
                    }
                }
            }
            out += &self.text[at..stop];
            let Some((old, new)) = next else { break };
            if !new.dfg.dynamic_types.is_empty() {
                // Cranelift cannot read back what it prints for these, so the function stays as written.
                at = old.span.start;
                continue;
            }
            let printed = new.display().to_string();
            let (first_line, body) = printed.split_once('\n').unwrap_or((&printed, ""));
            out += first_line;
            while let Some(comment) = comments.next_if(|comment| comment.offset < old.span.end) {
                if let Some(text) = comment.directive().and_then(|_| carry_over(&comment, next)) {
                    out += "\n    ";
                    out += &text;
                }
            }
            out += "\n";
            out += body.trim_end();
            at = old.span.end;
        }
        if !out.ends_with('\n') {
            out.push('\n');
        }
        out
    }
}

/// What becomes of a comment in or before a function.
fn carry_over(comment: &Comment, function: Option<(&CaseFunction, &Function)>) -> Option<String> {
    let Some(directive) = comment.directive() else { return Some(comment.text.to_owned()) };
    if directive.key == "expect" {
        return None;
    }
    // `shared vN` stands for the load's region, and the load may be gone.
    if let ("fact", Some((old, new))) = (directive.key, function)
        && directive.function.is_none_or(|name| name == old.func.name.to_string())
        && let Some(number) = directive.body.strip_prefix("shared v")
        && let Ok(number) = number.parse()
        && let Some(load) = old.func.dfg.value_def(Value::from_u32(number)).inst()
        && new.layout.inst_block(load).is_none()
    {
        let region = |func: &Function, inst| {
            func.dfg.insts[inst].memflags().map(|flags| func.dfg.mem_flags[flags].alias_region())
        };
        let mut insts = new.layout.blocks().flat_map(|block| new.layout.block_insts(block));
        let heir = insts.find(|&inst| {
            new.dfg.insts[inst].opcode().can_load() && region(new, inst) == region(&old.func, load)
        })?;
        return Some(format!("; fact: shared {}", new.dfg.inst_results(heir).first()?));
    }
    Some(comment.text.to_owned())
}
