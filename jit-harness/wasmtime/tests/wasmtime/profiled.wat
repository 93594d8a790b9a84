;; `hot` adds to 1,000 words 20,000 times. Every fourth time its arrays overlap, so its guard fails.
;; `never` is never called.
(module (memory (export "memory") 1)
  (func $hot (param $dst i32) (param $src i32) (param $end i32)
    (loop $next
      (i32.store (local.get $dst) (i32.add (i32.load (local.get $src)) (i32.const 1)))
      (local.set $src (i32.add (local.get $src) (i32.const 4)))
      (br_if $next (i32.ne (local.tee $dst (i32.add (local.get $dst) (i32.const 4))) (local.get $end)))))
  (func $never (param $dst i32) (param $end i32)
    (loop $next
      (i32.store (local.get $dst) (i32.add (i32.load (local.get $dst)) (i32.const 1)))
      (br_if $next (i32.ne (local.tee $dst (i32.add (local.get $dst) (i32.const 4))) (local.get $end)))))
  (func $"<main>" (export "_start") (local $round i32)
    (loop $again
      (call $hot (i32.const 4)
        (select (i32.const 8000) (i32.const 0) (i32.and (local.get $round) (i32.const 3)))
        (i32.const 4004))
      (br_if $again
        (i32.ne (local.tee $round (i32.add (local.get $round) (i32.const 1))) (i32.const 20000))))))
