//! From text to a [`Case`].

use super::call::Names;
use super::scan::{Comment, Directive, scan};
use super::{Call, Case, CaseFunction, Check, MAX_MEMORY, PAGE, call};
use crate::settings::{self, Settings};
use anyhow::{Context, Result, anyhow, bail, ensure};
use cranelift_reader::{IsaSpec, ParseOptions};
use std::sync::Arc;

impl Case {
    /// Parses a case. An error is one line that starts with `name` and the line number.
    pub fn parse(name: &str, text: &str) -> Result<Case> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let scan = scan(&text);
        if let Some((line, message)) = &scan.oversized {
            bail!("{name}:{line}: {message}");
        }
        let file =
            crate::panics::catch(|| cranelift_reader::parse_test(&text, ParseOptions::default()))
                .map_err(|panic| anyhow!("{name}: Cranelift's reader panicked at {panic}"))?
                .map_err(|error| {
                    anyhow!("{name}:{}: {}", error.location.line_number.max(1), error.message)
                })?;
        ensure!(!file.functions.is_empty(), "{name}:1: the file has no function");
        ensure!(file.functions.len() == scan.function_ends.len(), "{name}: unbalanced braces");

        let mut functions: Vec<CaseFunction> = Vec::new();
        let mut names = Names::new();
        for ((func, details), &end) in file.functions.into_iter().zip(&scan.function_ends) {
            let line = details.location.line_number;
            let from = scan.lines[line - 1].max(functions.last().map_or(0, |last| last.span.end));
            let start = from + text[from..].find("function").unwrap_or(0);
            names.entry(func.name.to_string()).or_insert(functions.len());
            let (facts, expectations) = Default::default();
            let map = Arc::new(details.map);
            functions.push(CaseFunction { func, facts, expectations, line, span: start..end, map });
        }
        let tests = |kind| file.commands.iter().any(|test| test.command == kind);
        let (flags, isas) = match file.isa_spec {
            IsaSpec::None(flags) => (flags, Vec::new()),
            IsaSpec::Some(isas) => (isas[0].flags().clone(), isas),
        };
        // The reader drops the `target` lines whose backend is not built in.
        let mut header = text[..functions[0].span.start].lines();
        let target = header.find_map(|line| line.trim().strip_prefix("target "));
        let only_for = if tests("interpret") && !tests("run") {
            Some("Cranelift's interpreter".to_owned())
        } else {
            target.filter(|_| isas.is_empty()).map(str::to_owned)
        };
        let mut case = Case {
            name: name.to_owned(),
            text: String::new(),
            functions,
            memory: 16 * PAGE,
            read_only: Vec::new(),
            setup: Vec::new(),
            checks: Vec::new(),
            data: Vec::new(),
            settings: Settings::default(),
            flags,
            isas,
            only_for,
            faults_are_fatal: false,
            inlines: false,
        };
        let mut directives: Vec<_> =
            scan.comments.iter().filter_map(|at| Some((at, at.directive()?))).collect();
        // Ranges are checked against the arena's size, wherever that is written.
        directives.sort_by_key(|(_, directive)| directive.key != "memory");
        for (comment, directive) in directives {
            case.apply(comment, &directive, &names)
                .map_err(|error| anyhow!("{name}:{}: {error:#}", comment.line))?;
        }
        case.text = text;
        Ok(case)
    }

    fn apply(&mut self, comment: &Comment, directive: &Directive, names: &Names) -> Result<()> {
        let (body, line) = (directive.body, comment.line);
        match directive.key {
            "memory" => {
                self.memory = pages(body)?;
                ensure!(self.memory <= MAX_MEMORY, "the arena is at most {MAX_MEMORY} bytes");
            }
            "read-only" => {
                let (from, to) = body.split_once("..").context("expected FROM..TO")?;
                let range = pages(from)?..pages(to)?;
                ensure!(!range.is_empty() && range.end <= self.memory, "not a part of the arena");
                self.read_only.push(range);
            }
            "data" => {
                let (name, hex) = body.split_once([' ', '\t']).context("expected %NAME HEX")?;
                ensure!(name.starts_with('%'), "expected %NAME, found `{name}`");
                let taken = names.contains_key(name) || self.data.iter().any(|data| data.0 == name);
                ensure!(!taken, "{name} is already defined");
                self.data.push((name.to_owned(), bytes(hex)?));
            }
            "setup" => {
                let (call, rest) = Call::parse(body, line, self, names)?;
                ensure!(rest.is_empty(), "unexpected `{rest}` after the call");
                self.setup.push(call);
            }
            key @ ("call" | "bench") => {
                self.checks.push(Check::parse(body, line, key == "bench", self, names)?);
            }
            "run" => {
                // Cranelift calls the function above the command, whatever name it gives.
                let started = self.functions.partition_point(|f| f.span.start < comment.offset);
                let named = || {
                    let name = body.split_once(':')?.1.split('(').next()?;
                    names.get(name.trim()).copied()
                };
                let index = started.checked_sub(1).or_else(named).context("no function to run")?;
                self.checks.push(Check::parse_run(body, line, index, self)?);
            }
            "set" => {
                for assignment in body.split([',', ' ', '\t']).filter(|word| !word.is_empty()) {
                    self.settings.set.push(settings::parse_assignment(assignment)?);
                }
            }
            "passes" => self.settings.passes = Some(settings::parse_passes(body)?),
            "disable" => self.settings.disable.extend(settings::parse_passes(body)?),
            "callees" => {
                ensure!(body == "inline", "expected `inline`, found `{body}`");
                self.inlines = true;
            }
            "fact" => {
                self.faults_are_fatal |= body == "faults-are-fatal";
                let function = self.subject(comment, directive, names)?;
                function.facts.parse_line(body, &function.func)?;
            }
            "expect" => {
                self.subject(comment, directive, names)?.expectations.push((line, body.parse()?));
            }
            _ => {}
        }
        Ok(())
    }

    /// The function that a directive names, or else the one that it stands in or before. After the
    /// last function, that one.
    fn subject(
        &mut self,
        comment: &Comment,
        directive: &Directive,
        names: &Names,
    ) -> Result<&mut CaseFunction> {
        let index = match directive.function {
            Some(name) => call::function_named(name, names)?,
            None => self.functions.partition_point(|function| function.span.end <= comment.offset),
        };
        let last = self.functions.len() - 1;
        Ok(&mut self.functions[index.min(last)])
    }
}

fn pages(text: &str) -> Result<usize> {
    let size = call::integer(text.trim(), 64).ok().map(|size| size as usize);
    size.filter(|size| size % PAGE == 0)
        .with_context(|| format!("expected a multiple of {PAGE}, found `{}`", text.trim()))
}

fn bytes(hex: &str) -> Result<Vec<u8>> {
    let digits: Option<Vec<u32>> =
        hex.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_digit(16)).collect();
    let digits = digits.filter(|all| all.len() % 2 == 0).context("expected pairs of hex digits")?;
    Ok(digits.chunks(2).map(|pair| (pair[0] * 16 + pair[1]) as u8).collect())
}
