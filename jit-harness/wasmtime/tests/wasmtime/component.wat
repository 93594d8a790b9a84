;; A WASI 0.2 command. It fills memory with a random byte between the timer calls, and succeeds if
;; the last byte is that one.
(component
  (import "wasi:random/random@0.2.0" (instance $random (export "get-random-u64" (func (result u64)))))
  (import "bench" (instance $bench (export "start" (func)) (export "end" (func))))
  (core func $get (canon lower (func $random "get-random-u64")))
  (core func $start (canon lower (func $bench "start")))
  (core func $end (canon lower (func $bench "end")))
  (core module $main
    (import "host" "get" (func $get (result i64)))
    (import "host" "start" (func $start))
    (import "host" "end" (func $end))
    (memory 1)
    (func (export "run") (result i32) (local $at i32) (local $byte i32)
      (local.set $byte (i32.and (i32.wrap_i64 (call $get)) (i32.const 255)))
      (call $start)
      (loop $next
        (i32.store8 (local.get $at) (local.get $byte))
        (br_if $next (i32.ne (local.tee $at (i32.add (local.get $at) (i32.const 1))) (i32.const 9999))))
      (call $end)
      (i32.ne (i32.load8_u (i32.const 9998)) (local.get $byte))))
  (core instance $main (instantiate $main (with "host" (instance
    (export "get" (func $get)) (export "start" (func $start)) (export "end" (func $end))))))
  (func $run (result (result)) (canon lift (core func $main "run")))
  (instance $cli (export "run" (func $run)))
  (export "wasi:cli/run@0.2.0" (instance $cli)))
