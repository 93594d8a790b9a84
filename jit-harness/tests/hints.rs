//! Each hint is shown on a refusal and then followed as it is written, and the loop improves.

use cranelift_codegen::ir::Function;
use looplift::{Facts, Optimizer, Remark, Report};
use looplift_cli::Target;
use looplift_cli::scaling::PRODUCT;

#[derive(Clone)]
struct Input {
    clif: String,
    options: String,
    facts: Vec<&'static str>,
}

/// A loop over `body`, in which `v11` and `v12` step through two arrays and `v9` is a float sum.
/// The flags `/*a*/`, `/*b*/` and `/*load*/` stand for those that a hint may ask for.
fn kernel(count: &str, body: &str) -> Input {
    let clif = format!(
        "function %f(i64, i64, i64) -> f32 {{
            region0 = 0 \"a\"
            region1 = 1 \"b\"
            fn0 = %callee(i32) -> i32
        block0(v0: i64, v1: i64, v2: i64):
            v3 = iconst.i64 0
            v4 = iconst.i64 1
            v5 = iconst.i64 2
            v6 = f32const 0.0
            v7 = {count}
            jump block1(v3, v6)
        block1(v8: i64, v9: f32):
            v13 = icmp slt v8, v7
            brif v13, block2, block3
        block2:
            v10 = ishl v8, v5
            v11 = iadd v0, v10
            v12 = iadd v1, v10
            v14 = iadd v8, v4
            {body}
        block3:
            return v9
        }}"
    );
    Input { clif, options: String::new(), facts: Vec::new() }
}

const UNKNOWN: &str = "iadd v2, v4";
const NEXT: &str = "jump block1(v14, v9)";

fn copy(load: &str, more: &str) -> Input {
    let body = format!("v20 = load.i32 {load} v11\n v21 = imul v20, v20\n {more}\n {NEXT}");
    kernel(UNKNOWN, &body)
}

fn float_sum(load: &str, more: &str) -> Input {
    let body =
        format!("v20 = load.f32 {load} v11\n {more}\n v29 = fadd v9, v20\n jump block1(v14, v29)");
    kernel(UNKNOWN, &body)
}

impl Input {
    fn set(mut self, options: &str) -> Input {
        self.options += &format!(",{options}");
        self
    }

    fn state(mut self, fact: &'static str) -> Input {
        self.facts.push(fact);
        self
    }

    fn report(&self) -> Report {
        let clif = ["/*a*/", "/*b*/", "/*load*/"]
            .iter()
            .fold(self.clif.clone(), |it, flag| it.replace(flag, ""));
        let mut func: Function = cranelift_reader::parse_functions(&clif).unwrap().remove(0);
        let (isa, mut facts) = (Target::host().unwrap().speed, Facts::new());
        for fact in &self.facts {
            facts.parse_line(fact, &func).unwrap();
        }
        let options = format!("{},hints.check=1", self.options).parse().unwrap();
        Optimizer::with_options(&*isa, options).run_with(&mut func, &facts)
    }

    fn refusal(&self, code: &str) -> Remark {
        let report = self.report();
        let found = report.remarks().iter().find(|remark| remark.code() == code);
        found.unwrap_or_else(|| panic!("no {code} in\n{report}")).clone()
    }

    fn follow(mut self, step: &str) -> Input {
        match step.split('`').nth(1) {
            None if step.contains("alias regions") => {
                self.clif = self.clif.replace("/*a*/", "region0").replace("/*b*/", "region1");
                self
            }
            Some("notrap can_move") => {
                self.clif = self.clif.replace("/*load*/", "notrap can_move");
                self
            }
            Some("pure") => self.state("pure fn0"),
            Some("extent") => self.state("extent none v0 65536*4").state("extent none v1 65536*4"),
            Some("loop-hint") => self.state("loop-hint block1 0.5 0"),
            Some("faults-are-fatal") => self.state("faults-are-fatal"),
            Some("may-recurse false") => self.state("may-recurse false"),
            Some("reassociate-floats" | "LOOPLIFT_PERMIT=reassociate-floats") => {
                self.state("reassociate-floats")
            }
            Some("level=numeric" | "LOOPLIFT=numeric") => {
                Input { options: format!("level=numeric,{}", self.options), ..self }
            }
            Some(setting) => self.set(setting),
            None => panic!("cannot follow: {step}"),
        }
    }

    /// The refusal's hint has exactly these steps, and following them brings the remark `gain`.
    #[track_caller]
    fn improves(self, code: &str, steps: &[&str], gain: &str) {
        let hint =
            self.refusal(code).hint().unwrap_or_else(|| panic!("no hint in\n{}", self.report()));
        let given: Vec<&str> = hint.split("; and ").collect();
        let agrees = given.iter().zip(steps).all(|(given, step)| given.contains(step));
        assert!(given.len() == steps.len() && agrees, "{hint}");
        let gains = |report: &Report| {
            report
                .remarks()
                .iter()
                .any(|it| it.applied() && it.pass().is_some_and(|pass| pass.name() == gain))
        };
        assert!(!gains(&self.report()), "{}", self.report());
        let report = given.into_iter().fold(self, Input::follow).report();
        assert!(gains(&report), "{report}");
    }
}

#[test]
fn facts_about_floats_and_faults() {
    float_sum("notrap", "").improves("float-order", &["reassociate-floats"], "vectorize");
    copy("", "store v21, v12").improves("may-fault", &["extent"], "vectorize");
    let body = "store v8, v11\n v20 = load.i32 readonly v1\n store v20, v11";
    let late = kernel(UNKNOWN, &format!("{body}\n {NEXT}")).set("passes=licm+rotate");
    late.improves("trap-order", &["faults-are-fatal"], "licm");
}

#[test]
fn a_hint_names_every_step() {
    let both = float_sum("", "store v20, v12");
    let code =
        if both.report().to_string().contains("may-fault") { "may-fault" } else { "float-order" };
    both.improves(code, &["extent", "reassociate-floats"], "vectorize");
}

#[test]
fn an_obstacle_with_no_remedy_is_named_and_there_is_no_hint() {
    let call = "v22 = call fn0(v21)\n atomic_store v22, v12";
    let report = copy("notrap", call).set("passes=vectorize").report();
    assert!(report.remarks().iter().all(|remark| remark.hint().is_none()), "{report}");
    assert!(report.remarks().len() > 1 && report.remarks()[0].code() == "opaque-call", "{report}");
}

#[test]
fn facts_about_callees() {
    let call =
        "v22 = ireduce.i32 v2\n v23 = call fn0(v22)\n v24 = iadd v21, v23\n store notrap v24, v12";
    let input = copy("notrap", call).state("may-recurse false");
    input.clone().improves("opaque-call", &["pure"], "vectorize");
    input.clone().set("level=numeric,passes=vectorize+licm+rotate").improves(
        "has-call",
        &["pure"],
        "vectorize",
    );
    let body = format!("v20 = load.i32 v1\n v21 = call fn0(v20)\n trapz v21, user1\n {NEXT}");
    let input =
        kernel(UNKNOWN, &body).state("may-recurse false").set("level=numeric,passes=licm+rotate");
    input.improves("call-may-write", &["pure"], "licm");
}

#[test]
fn flags_on_accesses() {
    let reload = |load: &str| {
        let body =
            format!("v20 = load.i32 notrap {load} v0\n store notrap /*b*/ v20, v12\n {NEXT}");
        kernel(UNKNOWN, &body).set("passes=licm+rotate")
    };
    reload("/*a*/").improves("may-alias", &["alias regions"], "licm");
    let mut same = reload("");
    same.clif = same.clif.replace("v12 = iadd v1", "v12 = iadd v0");
    assert_eq!(same.refusal("may-alias").hint(), None);

    let sometimes = |address: &str| {
        let body = format!(
            "v20 = load.i32 notrap v11\n brif v20, block4, block1(v14, v9)
            block4:\n v21 = load.f32 /*load*/ {address}\n v22 = fadd v9, v21\n jump block1(v14, v22)"
        );
        kernel(UNKNOWN, &body).set("passes=licm+rotate")
    };
    sometimes("v1").improves("may-not-run", &["extent"], "licm");
    sometimes("v1-4").improves("may-not-run", &["can_move"], "licm");
}

#[test]
fn limits_on_unrolling() {
    let fill = |count: u64| {
        let body = format!("store notrap v8, v11\n {NEXT}");
        kernel(&format!("iconst.i64 {count}"), &body).set("passes=unroll")
    };
    fill(4).set("unroll.threshold=1,unroll.discount=0").improves(
        "unroll-over-budget",
        &["unroll.threshold"],
        "unroll",
    );
    let code = "unroll-too-many-iterations";
    fill(100).improves(code, &["unroll.max-iterations"], "unroll");
    assert_eq!(fill(1 << 27).refusal(code).hint(), None);
}

#[test]
fn budgets() {
    let plain = copy("notrap", "store notrap v21, v12");
    plain.clone().set("budget.loop-size=3").improves(
        "loop-too-large",
        &["budget.loop-size"],
        "vectorize",
    );

    let tests = (10..18).map(|at| format!("block{at}:\n brif v2, block{}, block9\n", at + 1));
    let padding: String = (100..500).map(|at| format!("v{at} = iadd v0, v1\n")).collect();
    let entry = format!(
        "jump block10\n{}block9:\n{padding} return v6\nblock18:\n jump block1(v3, v6)",
        tests.collect::<String>()
    );
    let seldom = Input { clif: plain.clif.replace("jump block1(v3, v6)", &entry), ..plain };
    seldom.improves("seldom-reached", &["budget.rarity"], "vectorize");

    let product =
        Input { clif: PRODUCT.build(1).to_string(), options: String::new(), facts: Vec::new() };
    product.clone().state("may-recurse true").improves(
        "frame-too-large",
        &["may-recurse"],
        "vectorize",
    );
    let poor = product.state("module-share 1 100000");
    let code = if poor.report().to_string().contains("growth-budget") {
        "growth-budget"
    } else {
        "effort-budget"
    };
    poor.improves(code, &["budget.growth"], "vectorize");
}

#[test]
fn levels_and_profiles() {
    let taps = (22..92).map(|at| {
        format!("v{} = load.i32 notrap v11+{}\n v{at} = iadd v{}, v{0}\n", at + 100, at * 4, at - 1)
    });
    let many = copy("notrap", &format!("{} store notrap v91, v12", taps.collect::<String>()));
    many.improves("too-many-accesses", &["level=numeric"], "vectorize");

    let body = "v20 = load.i32 notrap can_move readonly v1\n store notrap v20, v1+4
        v21 = icmp ne v14, v7\n brif v21, block1(v14, v9), block3";
    let mut rest = kernel("band v2, v5", body).state("module-share 1 2");
    rest.clif = rest.clif.replace("brif v13, block2, block3", "jump block2");
    rest.improves("remainder-loop", &["loop-hint"], "licm");
}

#[test]
fn a_plug_in_gives_only_hints_that_its_user_can_follow() {
    let sum = float_sum("notrap", "").set("hints.plug-in=1");
    sum.improves("float-order", &["LOOPLIFT_PERMIT"], "vectorize");
    let faulting = copy("", "store v21, v12").set("hints.plug-in=1");
    assert_eq!(faulting.refusal("may-fault").hint(), None);
}
