//! Schedules: the order in which a nest's iterations run, and how many run side by side.

pub mod choose;
pub mod cost;
mod fuse;
mod jam;
pub mod legality;
mod reorder;
mod tile;

use super::Nest;
use super::form::tree::{Loop, Stmt};
use super::prove::needs::Space;

impl Nest<'_> {
    /// Replaces each loop, inner ones first, by what `edit` appends. `space` surrounds the loop.
    pub fn edit_in_space(
        &mut self,
        body: &mut Vec<Stmt>,
        space: &mut Space,
        edit: &mut impl FnMut(&mut Self, Loop, &Space, &mut Vec<Stmt>),
    ) {
        for mut stmt in std::mem::take(body) {
            match stmt {
                Stmt::Loop(mut lp) => {
                    space.loops.push((lp.counter, lp.count.clone()));
                    self.edit_in_space(&mut lp.body, space, edit);
                    space.loops.pop();
                    edit(self, lp, space, body);
                    continue;
                }
                Stmt::If(cond, ref mut then, ref mut otherwise) => {
                    for (arm, taken) in [(then, true), (otherwise, false)] {
                        let depth = space.unless.len();
                        space.unless.extend(self.skipped_if(cond, taken));
                        self.edit_in_space(arm, space, edit);
                        space.unless.truncate(depth);
                    }
                }
                _ => {}
            }
            body.push(stmt);
        }
    }

    /// Collects the sites of one loop.
    fn collect_loop(&mut self, lp: &mut Loop, around: &Space) {
        let mut inside = around.clone();
        inside.loops.push((lp.counter, lp.count.clone()));
        self.collect_sites(&mut lp.body, &inside);
    }
}
