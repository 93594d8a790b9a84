//! The log of the calls that a run makes to the harness.

/// Calls past this many are only counted and hashed.
const KEPT: usize = 1 << 16;

/// The calls that one run made to the harness's imports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallLog {
    /// The first calls: each one's import and argument.
    pub calls: Vec<(&'static str, u64)>,
    pub count: u64,
    hash: u64,
}

impl CallLog {
    /// Allocates up front, because a timeout may abandon `push` at any instruction.
    pub(super) fn preallocated() -> Self {
        CallLog { calls: Vec::with_capacity(KEPT), count: 0, hash: 0 }
    }

    pub(super) fn clear(&mut self) {
        self.calls.clear();
        (self.count, self.hash) = (0, 0);
    }

    pub(super) fn push(&mut self, import: &'static str, argument: u64) {
        if self.calls.len() < KEPT {
            self.calls.push((import, argument));
        }
        self.count += 1;
        self.hash = mix(self.hash ^ argument).wrapping_add(import.len() as u64);
    }

    /// How this log differs from the original's, if it does.
    pub fn difference(&self, original: &CallLog) -> Option<String> {
        if self == original {
            return None;
        }
        let at = self.calls.iter().zip(&original.calls).take_while(|(a, b)| a == b).count();
        if at == KEPT {
            let counts = format!("{} calls against {}", self.count, original.count);
            return Some(format!("its calls differ after the first {KEPT} ({counts})"));
        }
        let show = |log: &CallLog| match log.calls.get(at) {
            Some((import, argument)) => format!("%{import}({argument:#x})"),
            None => "missing".to_owned(),
        };
        Some(format!("call {} is {}, but the original's is {}", at + 1, show(self), show(original)))
    }
}

pub(super) fn mix(value: u64) -> u64 {
    let product = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}
