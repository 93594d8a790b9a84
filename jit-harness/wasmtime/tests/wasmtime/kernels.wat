;; Loops that a vectorizer, a check remover or a nest scheduler would rewrite. The tests put these
;; after declarations of the memories, and replace PTR with their index type and DST and SRC with
;; their names. Each function takes two addresses and a count.

(global $steps (export "steps") (mut i64) (i64.const 0))

;; dst[i] = 3 * dst[i] + src[i], tested at the bottom, with pointers, as LLVM leaves it.
(func (export "scale-add") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64)
  (if (PTR.ne (local.get $n) (PTR.const 0)) (then
    (loop $next
      (i32.store DST (local.get $dst)
        (i32.add (i32.mul (i32.load DST (local.get $dst)) (i32.const 3))
                 (i32.load SRC (local.get $src))))
      (local.set $dst (PTR.add (local.get $dst) (PTR.const 4)))
      (local.set $src (PTR.add (local.get $src) (PTR.const 4)))
      (br_if $next (PTR.ne (local.tee $n (PTR.sub (local.get $n) (PTR.const 1))) (PTR.const 0))))))
  (i64.const 0))

;; dst[i] = 7, tested at the top, with an index.
(func (export "fill") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64) (local $i PTR)
  (block $done (loop $next
    (br_if $done (PTR.ge_u (local.get $i) (local.get $n)))
    (i32.store8 DST (PTR.add (local.get $dst) (local.get $i)) (i32.const 7))
    (local.set $i (PTR.add (local.get $i) (PTR.const 1)))
    (br $next)))
  (i64.const 0))

;; Copies bytes from the last to the first.
(func (export "copy-down") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64)
  (block $done (loop $next
    (br_if $done (PTR.eqz (local.get $n)))
    (local.set $n (PTR.sub (local.get $n) (PTR.const 1)))
    (i32.store8 DST (PTR.add (local.get $dst) (local.get $n))
      (i32.load8_u SRC (PTR.add (local.get $src) (local.get $n))))
    (br $next)))
  (i64.const 0))

;; Converts integers to doubles, unrolled by two. Offsets in instructions do not wrap.
(func (export "widen-pairs") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64)
  (block $done (loop $next
    (br_if $done (PTR.lt_u (local.get $n) (PTR.const 2)))
    (f64.store DST (local.get $dst) (f64.convert_i32_s (i32.load SRC (local.get $src))))
    (f64.store DST offset=8 (local.get $dst)
      (f64.convert_i32_s (i32.load SRC offset=4 (local.get $src))))
    (local.set $dst (PTR.add (local.get $dst) (PTR.const 16)))
    (local.set $src (PTR.add (local.get $src) (PTR.const 8)))
    (local.set $n (PTR.sub (local.get $n) (PTR.const 2)))
    (br $next)))
  (i64.const 0))

;; A widening sum, which writes nothing.
(func (export "sum") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64) (local $sum i64)
  (if (PTR.ne (local.get $n) (PTR.const 0)) (then
    (loop $next
      (local.set $sum (i64.add (local.get $sum) (i64.load32_s SRC (local.get $src))))
      (local.set $src (PTR.add (local.get $src) (PTR.const 4)))
      (br_if $next (PTR.ne (local.tee $n (PTR.sub (local.get $n) (PTR.const 1))) (PTR.const 0))))))
  (local.get $sum))

;; *dst += src[i], and a count in a global. Both must be exact at a trap.
(func (export "accumulate") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64)
  (block $done (loop $next
    (br_if $done (PTR.eqz (local.get $n)))
    (global.set $steps (i64.add (global.get $steps) (i64.const 1)))
    (i32.store DST (local.get $dst)
      (i32.add (i32.load DST (local.get $dst)) (i32.load16_u SRC (local.get $src))))
    (local.set $src (PTR.add (local.get $src) (PTR.const 2)))
    (local.set $n (PTR.sub (local.get $n) (PTR.const 1)))
    (br $next)))
  (i64.const 0))

;; Counts up to the first zero byte, which may come before the end of memory does.
(func (export "length") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64)
  (local $length i64)
  (block $done (loop $next
    (br_if $done (PTR.eqz (local.get $n)))
    (br_if $done (i32.eqz (i32.load8_u SRC (local.get $src))))
    (local.set $length (i64.add (local.get $length) (i64.const 1)))
    (local.set $src (PTR.add (local.get $src) (PTR.const 1)))
    (local.set $n (PTR.sub (local.get $n) (PTR.const 1)))
    (br $next)))
  (local.get $length))

;; dst[i] = 1000 / src[i], which has two ways to trap.
(func (export "divide") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64) (local $i PTR)
  (block $done (loop $next
    (br_if $done (PTR.ge_u (local.get $i) (local.get $n)))
    (i32.store8 DST (PTR.add (local.get $dst) (local.get $i))
      (i32.div_u (i32.const 1000) (i32.load8_u SRC (PTR.add (local.get $src) (local.get $i)))))
    (local.set $i (PTR.add (local.get $i) (PTR.const 1)))
    (br $next)))
  (i64.const 0))

;; for i, for j: dst[i] += src[j * n + i]. It wants interchange.
(func (export "column-sums") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64)
  (local $i PTR) (local $j PTR) (local $cell PTR)
  (if (PTR.ne (local.get $n) (PTR.const 0)) (then
    (loop $column
      (local.set $cell (PTR.add (local.get $dst) (PTR.shl (local.get $i) (PTR.const 2))))
      (local.set $j (PTR.const 0))
      (loop $row
        (i32.store DST (local.get $cell)
          (i32.add (i32.load DST (local.get $cell))
            (i32.load SRC (PTR.add (local.get $src)
              (PTR.shl (PTR.add (PTR.mul (local.get $j) (local.get $n)) (local.get $i))
                       (PTR.const 2))))))
        (br_if $row (PTR.ne (local.tee $j (PTR.add (local.get $j) (PTR.const 1))) (local.get $n))))
      (br_if $column
        (PTR.ne (local.tee $i (PTR.add (local.get $i) (PTR.const 1))) (local.get $n))))))
  (i64.const 0))

;; for i, for j <= i: dst[j] ^= src[i]. The inner count varies, and so does its fuel.
(func (export "triangle") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64)
  (local $i PTR) (local $j PTR)
  (if (PTR.ne (local.get $n) (PTR.const 0)) (then
    (loop $outer
      (local.set $j (PTR.const 0))
      (loop $inner
        (i32.store8 DST (PTR.add (local.get $dst) (local.get $j))
          (i32.xor (i32.load8_u DST (PTR.add (local.get $dst) (local.get $j)))
                   (i32.load8_u SRC (PTR.add (local.get $src) (local.get $i)))))
        (br_if $inner
          (PTR.le_u (local.tee $j (PTR.add (local.get $j) (PTR.const 1))) (local.get $i))))
      (br_if $outer
        (PTR.ne (local.tee $i (PTR.add (local.get $i) (PTR.const 1))) (local.get $n))))))
  (i64.const 0))

;; Stores only the odd bytes, so that iterations cost different amounts of fuel.
(func (export "filter") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64)
  (local $i PTR) (local $byte i32)
  (block $done (loop $next
    (br_if $done (PTR.ge_u (local.get $i) (local.get $n)))
    (local.set $byte (i32.load8_u SRC (PTR.add (local.get $src) (local.get $i))))
    (if (i32.and (local.get $byte) (i32.const 1))
      (then (i32.store8 DST (PTR.add (local.get $dst) (local.get $i)) (local.get $byte))))
    (local.set $i (PTR.add (local.get $i) (PTR.const 1)))
    (br $next)))
  (i64.const 0))

;; Copies n bytes n times with a bulk operation, whose fuel is not a constant.
(func (export "bulk") (param $dst PTR) (param $src PTR) (param $n PTR) (result i64) (local $i PTR)
  (block $done (loop $next
    (br_if $done (PTR.ge_u (local.get $i) (local.get $n)))
    (memory.copy DST SRC (PTR.add (local.get $dst) (local.get $i)) (local.get $src) (local.get $n))
    (local.set $i (PTR.add (local.get $i) (PTR.const 1)))
    (br $next)))
  (i64.const 0))
