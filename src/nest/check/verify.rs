//! The verifier: checks that a kernel is well formed, whatever it computes.

use crate::analysis::poly::Poly;
use crate::nest::form::kernel::Kernel;
use crate::nest::form::nodes::{Kind, NodeId, Nodes};
use crate::nest::form::tree::{Leave, Stmt};
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Block, Function, Type};
use rustc_hash::FxHashSet;

type Verdict = Result<(), String>;

struct Verifier<'a> {
    func: &'a Function,
    nodes: &'a Nodes,
    header: Block,
    /// The nodes that have a value at this point, and the order in which they got it.
    visible: FxHashSet<NodeId>,
    order: Vec<NodeId>,
    loops: usize,
}

/// Checks scopes, types and exits. `header` is that of the original's outermost loop.
pub fn verify(func: &Function, header: Block, nodes: &Nodes, kernel: &Kernel) -> Verdict {
    let (visible, order) = Default::default();
    let mut verifier = Verifier { func, nodes, header, visible, order, loops: 0 };
    for poly in kernel.assumptions.clauses().flatten() {
        verifier.poly(poly)?;
        require(poly.is_exact() && nodes.is_fixed(poly), "an assumption is not fixed and exact")?;
    }
    verifier.body(&kernel.body, None)?;
    let leaves = matches!(kernel.body.last(), Some(&Stmt::Exit(cond, ..)) if nodes.constant(cond) == Some(1));
    require(leaves, "it does not end by leaving the nest")
}

fn require(holds: bool, otherwise: &str) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise.to_owned()) }
}

impl Verifier<'_> {
    fn define(&mut self, id: NodeId) -> Verdict {
        self.order.push(id);
        if self.visible.insert(id) { Ok(()) } else { Err(format!("{id} is defined twice")) }
    }

    fn node(&mut self, id: NodeId) -> Verdict {
        let nodes = self.nodes;
        match &nodes[id].kind {
            _ if self.visible.contains(&id) => return Ok(()),
            Kind::Counter(_) | Kind::Def(_) => {
                return Err(format!("{id} is used outside its scope"));
            }
            Kind::Affine(poly) => self.poly(poly)?,
            Kind::Apply(_, args) => args.iter().try_for_each(|&arg| self.node(arg))?,
            Kind::Value(_) | Kind::Hoisted(_) | Kind::Resumed | Kind::Buffer => {}
        }
        self.define(id)
    }

    fn typed(&self, id: NodeId, wanted: Type) -> Verdict {
        let ty = self.nodes[id].ty;
        if ty == wanted { Ok(()) } else { Err(format!("{id} is {ty} where {wanted} is needed")) }
    }

    fn poly(&mut self, poly: &Poly) -> Verdict {
        poly.symbols().map(NodeId::of).try_for_each(|id| self.typed(id, I64).and(self.node(id)))
    }

    fn body(&mut self, body: &[Stmt], counter: Option<NodeId>) -> Verdict {
        let (outside, is_loop) = (self.order.len(), usize::from(counter.is_some()));
        counter.map_or(Ok(()), |counter| self.define(counter))?;
        self.loops += is_loop;
        body.iter().try_for_each(|stmt| self.statement(stmt))?;
        self.loops -= is_loop;
        self.order.drain(outside..).for_each(|id| _ = self.visible.remove(&id));
        Ok(())
    }

    fn statement(&mut self, stmt: &Stmt) -> Verdict {
        let (nodes, dfg) = (self.nodes, &self.func.dfg);
        stmt.uses().into_iter().try_for_each(|id| self.node(id))?;
        match stmt {
            Stmt::Load(value, access) | Stmt::Store(value, access) => {
                self.typed(*value, access.ty).and(self.poly(&access.offset))?;
                access.base.map_or(Ok(()), |base| self.typed(base, I64))?;
            }
            Stmt::Get(value, var) | Stmt::Set(var, value) | Stmt::Reduce(var, _, value) => {
                self.typed(*value, nodes.vars[*var])?
            }
            Stmt::Checked(def, inst, args) | Stmt::Pure(def, inst, args) => {
                self.typed(*def, dfg.value_type(dfg.first_result(*inst)))?;
                self.arguments(args, dfg.inst_args(*inst).iter().map(|&arg| dfg.value_type(arg)))?;
            }
            Stmt::Exit(_, leave, args) => {
                let (block, done) = match *leave {
                    Leave::To(block) => (block, None),
                    Leave::Again => (self.header, Some(I64)),
                };
                self.arguments(
                    args,
                    dfg.block_params(block).iter().map(|&param| dfg.value_type(param)).chain(done),
                )?;
            }
            Stmt::Break => require(self.loops > 0, "a break is outside any loop")?,
            Stmt::Loop(lp) => self.poly(&lp.count)?,
            Stmt::Trap(..) | Stmt::Call(..) | Stmt::If(..) => {}
        }
        if let Stmt::Trap(cond, ..) | Stmt::Exit(cond, ..) | Stmt::If(cond, ..) = *stmt {
            require(nodes[cond].ty.is_int(), "a condition is not a scalar integer")?;
        }
        stmt.def().map_or(Ok(()), |def| self.define(def))?;
        stmt.bodies().try_for_each(|body| self.body(body, stmt.as_loop().map(|lp| lp.counter)))
    }

    fn arguments(&self, args: &[NodeId], wanted: impl Iterator<Item = Type>) -> Verdict {
        require(
            args.iter().map(|&arg| self.nodes[arg].ty).eq(wanted),
            "arguments have the wrong types",
        )
    }
}
