//! The calls that a case makes, and what it expects of them.

use super::Case;
use anyhow::{Context, Result, anyhow, bail, ensure};
use cranelift_codegen::data_value::DataValue;
use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::{AbiParam, TrapCode, Type, types};
use cranelift_reader::{Comparison, RunCommand};

/// An argument or an expected result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arg {
    /// These bits, zero-extended.
    Bits(u128),
    /// The address at this offset from the arena's start.
    Arena(i64),
}

impl Arg {
    /// The bits, with the arena at `base`.
    pub fn bits(self, base: usize) -> u128 {
        match self {
            Arg::Bits(bits) => bits,
            Arg::Arena(offset) => (base as u64).wrapping_add_signed(offset).into(),
        }
    }
}

/// One call of a function of the case.
#[derive(Clone, Debug)]
pub struct Call {
    /// An index into [`Case::functions`].
    pub function: usize,
    pub args: Vec<Arg>,
    pub line: usize,
    /// As written, such as `%f(mem, 3)`.
    pub text: String,
}

/// What a check says the original function does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expected {
    /// Returns or traps.
    Anything,
    Returns(Vec<Arg>),
    ReturnsOtherThan(Vec<Arg>),
    Traps(TrapCode),
    Hangs,
}

/// A `call:`, `bench:`, `run:` or `print:` line.
#[derive(Clone, Debug)]
pub struct Check {
    pub call: Call,
    pub expected: Expected,
    /// Whether it is a `bench:` line.
    pub timed: bool,
}

/// The index of each function, by its name as CLIF prints it.
pub(super) type Names = std::collections::HashMap<String, usize>;

pub(super) fn function_named(name: &str, names: &Names) -> Result<usize> {
    names.get(name).copied().with_context(|| format!("the file has no function `{name}`"))
}

/// An integer that fits in `bits` as a signed or an unsigned number.
pub(super) fn integer(text: &str, bits: u32) -> Result<u128> {
    let digits = text.strip_prefix('-').unwrap_or(text).replace('_', "");
    let magnitude =
        digits.strip_prefix("0x").map_or(digits.parse(), |hex| u128::from_str_radix(hex, 16));
    let magnitude = magnitude.map_err(|_| anyhow!("expected an integer, found `{text}`"))?;
    let (negative, mask) = (text.starts_with('-'), u128::MAX >> (128 - bits));
    let most = if negative { mask / 2 + 1 } else { mask };
    ensure!(magnitude <= most, "`{text}` does not fit in {bits} bits");
    Ok(if negative { magnitude.wrapping_neg() & mask } else { magnitude })
}

fn value(text: &str, ty: Type, memory: usize) -> Result<Arg> {
    for (anchor, at) in [("mem", 0), ("end", memory as i64)] {
        let Some(offset) = text.strip_prefix(anchor) else { continue };
        ensure!(ty == types::I64, "`{text}` is an address, but the type is {ty}");
        let offset = offset.replace(' ', "");
        ensure!(offset.is_empty() || offset.starts_with(['+', '-']), "bad address `{text}`");
        let offset =
            if offset.is_empty() { 0 } else { integer(offset.trim_start_matches('+'), 64)? };
        return Ok(Arg::Arena(at.wrapping_add(offset as i64)));
    }
    let bits = match ty {
        types::F32 => {
            let exact = || text.parse().ok().map(Ieee32::bits);
            text.parse().ok().map(f32::to_bits).or_else(exact).map(u128::from)
        }
        types::F64 => {
            let exact = || text.parse().ok().map(Ieee64::bits);
            text.parse().ok().map(f64::to_bits).or_else(exact).map(u128::from)
        }
        _ if (1..=128).contains(&ty.bits()) => Some(integer(text, ty.bits())?),
        _ => bail!("a check cannot pass a {ty}"),
    };
    bits.map(Arg::Bits).with_context(|| format!("expected an {ty}, found `{text}`"))
}

fn values(list: &str, params: &[AbiParam], what: &str, memory: usize) -> Result<Vec<Arg>> {
    let words: Vec<&str> = list.trim().split_terminator(',').map(str::trim).collect();
    ensure!(words.len() == params.len(), "expected {} {what}, found {}", params.len(), words.len());
    words.iter().zip(params).map(|(word, param)| value(word, param.value_type, memory)).collect()
}

fn data_values(values: &[DataValue]) -> Vec<Arg> {
    let bits = |value: &DataValue| {
        let mut bytes = [0; 16];
        value.write_to_slice_le(&mut bytes);
        Arg::Bits(u128::from_le_bytes(bytes))
    };
    values.iter().map(bits).collect()
}

impl Call {
    /// Parses `%f(ARGS)`, and also returns the text after it.
    pub(super) fn parse<'a>(
        text: &'a str,
        line: usize,
        case: &Case,
        names: &Names,
    ) -> Result<(Call, &'a str)> {
        let parts =
            text.split_once(')').and_then(|(call, rest)| Some((call.split_once('(')?, rest)));
        let ((name, list), rest) = parts.context("expected a call such as `%f(mem, 1)`")?;
        let function = function_named(name.trim(), names)?;
        let params = &case.functions[function].func.signature.params;
        let args = values(list, params, "argument(s)", case.memory)?;
        let call = Call { function, args, line, text: format!("{name}({list})") };
        Ok((call, rest.split(';').next().unwrap_or_default().trim()))
    }
}

impl Check {
    pub(super) fn parse(
        text: &str,
        line: usize,
        timed: bool,
        case: &Case,
        names: &Names,
    ) -> Result<Check> {
        let (call, rest) = Call::parse(text, line, case, names)?;
        let expected = if let Some(list) = rest.strip_prefix("==").map(str::trim) {
            let list =
                list.strip_prefix('[').and_then(|list| list.strip_suffix(']')).unwrap_or(list);
            let returns = &case.functions[call.function].func.signature.returns;
            Expected::Returns(values(list, returns, "result(s)", case.memory)?)
        } else if let Some(code) = rest.strip_prefix("traps").map(str::trim) {
            Expected::Traps(code.parse().map_err(|()| anyhow!("unknown trap code `{code}`"))?)
        } else if rest == "hangs" && !timed {
            Expected::Hangs
        } else {
            ensure!(
                rest.is_empty(),
                "expected `== VALUE`, `traps CODE` or `hangs`, found `{rest}`"
            );
            Expected::Anything
        };
        Ok(Check { call, expected, timed })
    }

    /// Parses one of Cranelift's `run` and `print` commands.
    pub(super) fn parse_run(
        text: &str,
        line: usize,
        function: usize,
        case: &Case,
    ) -> Result<Check> {
        let func = &case.functions[function].func;
        let command =
            crate::panics::catch(|| cranelift_reader::parse_run_command(text, &func.signature))
                .map_err(|panic| anyhow!("Cranelift's reader panicked at {panic}"))?
                .map_err(|error| anyhow!(error.message))?;
        let (invocation, expected) = match command.context("expected a run command")? {
            RunCommand::Print(invocation) => (invocation, Expected::Anything),
            RunCommand::Run(invocation, Comparison::Equals, values) => {
                (invocation, Expected::Returns(data_values(&values)))
            }
            RunCommand::Run(invocation, Comparison::NotEquals, values) => {
                (invocation, Expected::ReturnsOtherThan(data_values(&values)))
            }
        };
        let list: Vec<String> = invocation.args.iter().map(DataValue::to_string).collect();
        let text = format!("{}({})", func.name, list.join(", "));
        let call = Call { function, args: data_values(&invocation.args), line, text };
        Ok(Check { call, expected, timed: false })
    }
}
