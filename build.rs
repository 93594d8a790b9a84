//! Checks that exactly one series of Cranelift is chosen. A `compile_error!` would be lost among
//! the errors that follow from the mistake.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let features = std::env::var("CARGO_CFG_FEATURE").unwrap_or_default();
    let series: Vec<_> = features.split(',').filter(|f| f.starts_with("cranelift-")).collect();
    let problem = match series[..] {
        [_] => return,
        [] => "none is on".to_owned(),
        _ => format!("`{}` are on", series.join("` and `")),
    };
    println!(
        "cargo::error=exactly one of the features `cranelift-133` to `cranelift-138` must be on, \
         but {problem}. The default is `cranelift-135`; for another, write \
         `default-features = false, features = [\"cranelift-NNN\"]` wherever looplift is a dependency"
    );
}
