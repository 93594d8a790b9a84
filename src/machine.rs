//! What work costs on each target. Both tiers price their choices with this table.
//!
//! The one scale is cycles of a recent desktop or server core. The figures are round numbers from
//! the vendors' optimization guides, so that no choice rests on one processor.

use cranelift_codegen::ir::types::F64;
use cranelift_codegen::ir::{Opcode, Type};

/// The part of the core that an operation occupies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Port {
    Scalar,
    Vector,
    /// The count is of cycles for which the divider is busy.
    Divider,
}

/// What Cranelift makes of one operation.
#[derive(Clone, Copy)]
pub struct Price {
    /// Machine instructions.
    pub count: f32,
    pub port: Port,
    /// Cycles from the operands to the result.
    pub latency: f32,
}

impl Price {
    /// What is assumed of an operation that has no price.
    pub const UNKNOWN: Price = Price { count: 8.0, port: Port::Scalar, latency: 8.0 };

    /// A call of something like `exp`, during which the core does little else.
    pub const CALL: Price = Price { count: 20.0, port: Port::Divider, latency: 40.0 };

    /// The price of `opcode` when it takes `count` instructions on `port`.
    pub fn of(opcode: Opcode, ty: Type, count: f32, port: Port) -> Price {
        use Opcode::*;
        match opcode {
            Fdiv | Sqrt => {
                let count = if ty.lane_type() == F64 { 4.5 } else { 3.5 };
                Price { count, port: Port::Divider, latency: 14.0 }
            }
            Fadd | Fsub | Fmul | Fma | Imul => Price { count, port, latency: count.max(3.5) },
            _ => Price { count, port, latency: count },
        }
    }
}

/// One level of the cache.
pub struct Cache {
    pub bytes: f32,
    /// How many rows of an array it holds when their length is a power of two, which makes them
    /// compete for the same sets and for entries of the TLB.
    pub rows: f32,
    /// The cycles that a miss adds, in a run of lines that the prefetcher follows and at its start.
    pub line_miss: f32,
    pub row_miss: f32,
}

pub const CACHE_LINE: f32 = 64.0;

/// The prices of one family of processors.
pub struct Machine {
    /// Instructions of any kind in a cycle, and of each kind.
    pub issue_width: f32,
    pub vector_ports: f32,
    pub load_ports: f32,
    pub store_ports: f32,
    pub branch_ports: f32,
    /// The least cycles for a line from the second-level cache, in sequence and at a stride.
    pub line: f32,
    pub strided_line: f32,
    pub caches: [Cache; 2],
    /// What a branch on data loses to mispredictions, on average.
    pub misprediction: f32,
    /// What it loses if it goes each way as often, at random: half the time to refill the pipeline.
    pub even_misprediction: f32,
    /// From a store to the load of the same bytes: of a scalar, and of a vector.
    pub forwarding: [f32; 2],
    /// The same when the load takes only some of its bytes from the store, and waits for the cache.
    pub blocked_forwarding: f32,
    /// How far the core runs ahead of a chain of dependent operations, into the code after its loop.
    pub run_ahead: f32,
    /// How much slower a loop is with a cold call in it, which spills what is live across it.
    pub cold_call_factor: f32,
    /// Instructions for a scalar `fmin` or `fmax`.
    float_extremum: f32,
}

pub const X86_64: Machine = Machine {
    issue_width: 4.5,
    vector_ports: 3.5,
    load_ports: 2.2,
    store_ports: 1.0,
    branch_ports: 1.0,
    line: 1.5,
    strided_line: 3.0,
    caches: [
        Cache { bytes: 32768.0, rows: 8.0, line_miss: 0.0, row_miss: 3.0 },
        Cache { bytes: 491520.0, rows: 512.0, line_miss: 4.0, row_miss: 20.0 },
    ],
    misprediction: 1.5,
    even_misprediction: 7.0,
    forwarding: [5.0, 9.0],
    blocked_forwarding: 20.0,
    run_ahead: 40.0,
    cold_call_factor: 1.4,
    float_extremum: 4.0,
};

/// Neoverse cores: two vector pipes at least, a larger first-level cache, and callee-saved floats.
pub const AARCH64: Machine = Machine {
    vector_ports: 2.0,
    load_ports: 2.0,
    caches: [
        Cache { bytes: 65536.0, rows: 8.0, line_miss: 0.0, row_miss: 3.0 },
        Cache { bytes: 983040.0, rows: 512.0, line_miss: 4.0, row_miss: 20.0 },
    ],
    cold_call_factor: 1.3,
    float_extremum: 1.0,
    ..X86_64
};

impl Machine {
    /// The price of a scalar operation from type `from` to `ty`. A divisor is a constant.
    pub fn scalar(&self, opcode: Opcode, from: Type, ty: Type) -> Price {
        use Opcode::*;
        let (count, port) = match opcode {
            Udiv | Sdiv | Urem | Srem => (6.0, Port::Scalar),
            Iconst | Ireduce | Jump => (0.0, Port::Scalar),
            Uextend | Sextend | Icmp => (0.5, Port::Scalar),
            Select | SelectSpectreGuard | Smin | Smax | Umin | Umax | Iabs => (2.0, Port::Scalar),
            Fmin | Fmax => (self.float_extremum, Port::Vector),
            _ if ty.is_float() || from.is_float() => (1.0, Port::Vector),
            _ => (1.0, Port::Scalar),
        };
        Price::of(opcode, ty, count, port)
    }
}
