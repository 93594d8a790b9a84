//! What the Rust drivers share. They are built without WASI's library, so this makes its one call.

#[link(wasm_import_module = "bench")]
unsafe extern "C" {
    safe fn start();
    safe fn end();
}

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    fn fd_write(fd: u32, buffers: *const [usize; 2], count: usize, written: *mut usize) -> u32;
}

/// Times `work`, and prints a checksum of the bytes that it returns.
pub fn measure(work: impl FnOnce() -> Vec<u8>) {
    start();
    let bytes = work();
    end();
    let hash = bytes.iter().fold(0u32, |hash, &b| hash.wrapping_mul(31).wrapping_add(b.into()));
    let line = format!("{} bytes, checksum {hash:08x}\n", bytes.len());
    // SAFETY: the one buffer and the count outlive the call.
    unsafe { fd_write(1, &[line.as_ptr() as usize, line.len()], 1, &mut 0) };
}

/// A seeded source of numbers, each below the bound that it is called with.
pub fn random() -> impl FnMut(u32) -> u32 {
    let mut state = 0u64;
    move |bound| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as u32 % bound
    }
}
