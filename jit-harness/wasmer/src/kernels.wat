;; The body of a module whose memories are $a and $b. They may be one memory.
;; Each kernel takes two addresses and a count.

;; a[p + i] = 3 * b[q + i] + i
(func $scale (export "scale") (param $p i32) (param $q i32) (param $n i32) (result i32) (local $i i32)
  (block $done
    (br_if $done (i32.eqz (local.get $n)))
    (loop $next
      (i32.store $a (i32.add (local.get $p) (i32.shl (local.get $i) (i32.const 2)))
        (i32.add (local.get $i) (i32.mul (i32.const 3)
          (i32.load $b (i32.add (local.get $q) (i32.shl (local.get $i) (i32.const 2)))))))
      (br_if $next (i32.ne (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $n)))))
  (local.get $i))

;; The sum of n words at q.
(func $sum (export "sum") (param $p i32) (param $q i32) (param $n i32) (result i32) (local $sum i32)
  (block $done
    (br_if $done (i32.eqz (local.get $n)))
    (loop $next
      (local.set $sum (i32.add (local.get $sum) (i32.load $b (local.get $q))))
      (local.set $q (i32.add (local.get $q) (i32.const 4)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 1))))))
  (local.get $sum))

;; a[p + i] += 0.5 * b[q + i], in floats
(func $saxpy (export "saxpy") (param $p i32) (param $q i32) (param $n i32) (result i32)
  (block $done
    (br_if $done (i32.eqz (local.get $n)))
    (loop $next
      (f32.store $a (local.get $p)
        (f32.add (f32.load $a (local.get $p)) (f32.mul (f32.const 0.5) (f32.load $b (local.get $q)))))
      (local.set $p (i32.add (local.get $p) (i32.const 4)))
      (local.set $q (i32.add (local.get $q) (i32.const 4)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 1))))))
  (local.get $p))

;; The n by n matrix at p gains the square of the one at q.
(func $square (export "square") (param $p i32) (param $q i32) (param $n i32) (result i32)
  (local $i i32) (local $j i32) (local $k i32) (local $at i32)
  (block $done
    (br_if $done (i32.eqz (local.get $n)))
    (loop $rows
      (local.set $j (i32.const 0))
      (loop $columns
        (local.set $k (i32.const 0))
        (local.set $at (i32.add (local.get $p)
          (i32.shl (i32.add (i32.mul (local.get $i) (local.get $n)) (local.get $j)) (i32.const 2))))
        (loop $terms
          (i32.store $a (local.get $at) (i32.add (i32.load $a (local.get $at)) (i32.mul
            (i32.load $b (i32.add (local.get $q)
              (i32.shl (i32.add (i32.mul (local.get $i) (local.get $n)) (local.get $k)) (i32.const 2))))
            (i32.load $b (i32.add (local.get $q)
              (i32.shl (i32.add (i32.mul (local.get $k) (local.get $n)) (local.get $j)) (i32.const 2)))))))
          (br_if $terms (i32.ne (local.tee $k (i32.add (local.get $k) (i32.const 1))) (local.get $n))))
        (br_if $columns (i32.ne (local.tee $j (i32.add (local.get $j) (i32.const 1))) (local.get $n))))
      (br_if $rows (i32.ne (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $n)))))
  (;the result of square;) (local.get $i))

;; a[p + i] = 1000 / (q - i), and the global counts the stores. It traps when i reaches q.
(global $stores (export "stores") (mut i32) (i32.const 0))
(func $divide (export "divide") (param $p i32) (param $q i32) (param $n i32) (result i32) (local $i i32)
  (block $done
    (br_if $done (i32.eqz (local.get $n)))
    (loop $next
      (i32.store $a (i32.add (local.get $p) (i32.shl (local.get $i) (i32.const 2)))
        (i32.div_u (i32.const 1000) (i32.sub (local.get $q) (local.get $i))))
      (global.set $stores (i32.add (global.get $stores) (i32.const 1)))
      (br_if $next (i32.ne (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $n)))))
  (local.get $i))

;; q times: adds a page, then adds its index to each of the n words at p. A movable memory moves.
(func $grow (export "grow") (param $p i32) (param $q i32) (param $n i32) (result i32)
  (local $i i32) (local $at i32)
  (loop $pages
    (drop (memory.grow $a (i32.const 1)))
    (local.set $i (i32.const 0))
    (loop $next
      (local.set $at (i32.add (local.get $p) (i32.shl (local.get $i) (i32.const 2))))
      (i32.store $a (local.get $at) (i32.add (i32.load $a (local.get $at)) (local.get $i)))
      (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $n))))
    (br_if $pages (local.tee $q (i32.sub (local.get $q) (i32.const 1)))))
  (memory.size $a))
