//! Fills and strokes translucent curves with tiny-skia.
#![no_main]

use tiny_skia::{FillRule, Paint, PathBuilder, Pixmap, Stroke, Transform};

const SIDE: u32 = 512;

#[unsafe(no_mangle)]
extern "C" fn _start() {
    let mut below = workload::random();
    let mut canvas = Pixmap::new(SIDE, SIDE).unwrap();
    workload::measure(|| {
        for _ in 0..500 {
            let mut outline = PathBuilder::new();
            outline.move_to(below(SIDE) as f32, below(SIDE) as f32);
            for _ in 0..3 {
                let [a, b, c, d, x, y] = [(); 6].map(|()| below(SIDE) as f32);
                outline.cubic_to(a, b, c, d, x, y);
            }
            let (path, mut paint) = (outline.finish().unwrap(), Paint::default());
            let [red, green, blue] = [(); 3].map(|()| below(256) as u8);
            paint.set_color_rgba8(red, green, blue, 160);
            canvas.fill_path(&path, &paint, FillRule::Winding, Transform::identity(), None);
            canvas.stroke_path(&path, &paint, &Stroke::default(), Transform::identity(), None);
        }
        canvas.take()
    });
}
