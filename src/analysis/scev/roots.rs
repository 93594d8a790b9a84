//! Arithmetic on recurrences whose coefficients are all constant.

use crate::ir::fold::mask;
use smallvec::SmallVec;

/// The inverse of an odd number modulo 2^64, by Newton's iteration.
pub fn inverse(odd: u64) -> u64 {
    (0..5).fold(odd, |x, _| x.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(x))))
}

/// `k!` as a number of twos and the inverse of its odd part.
pub fn factorial_parts(k: u32) -> (u32, u64) {
    let factorial: u64 = (1..=u64::from(k)).product();
    (factorial.trailing_zeros(), inverse(factorial >> factorial.trailing_zeros()))
}

/// `C(n, k)` modulo 2^64. The product is kept in 128 bits until the twos of `k!` are divided out.
pub fn choose(n: u128, k: u32) -> u64 {
    let (twos, odd_inverse) = factorial_parts(k);
    let product = (0..k).fold(1u128, |p, i| p.wrapping_mul(n.wrapping_sub(i.into())));
    ((product >> twos) as u64).wrapping_mul(odd_inverse)
}

/// The least `n` at which the recurrence `chain` is zero modulo 2^`bits`.
///
/// The search splits the iterations by their low bits. On the class `first + stride * x` the
/// recurrence is again a recurrence in `x`, so the class holds no root if all of its differences
/// have more trailing zeros than its first value. Few classes survive at each stride.
pub fn first_zero(chain: &[u64], bits: u32) -> Option<u64> {
    const MAX_CLASSES: usize = 2048;
    let at = |n: u128| {
        let terms = chain.iter().zip(0..).map(|(part, k)| part.wrapping_mul(choose(n, k)));
        terms.fold(0, u64::wrapping_add)
    };
    let zeros = |value: u64| (value & mask(bits)).trailing_zeros();
    let (mut classes, mut least) = (vec![(0u128, 1u128)], u128::MAX);
    for _ in 0..MAX_CLASSES {
        let Some((first, stride)) = classes.pop() else { return least.try_into().ok() };
        let mut parts: SmallVec<[u64; 4]> =
            (0..chain.len() as u128).map(|x| at(first + stride * x)).collect();
        for order in 1..parts.len() {
            for index in (order..parts.len()).rev() {
                parts[index] = parts[index].wrapping_sub(parts[index - 1]);
            }
        }
        if parts[0] & mask(bits) == 0 {
            least = least.min(first);
        } else if first < least && parts[1..].iter().any(|&part| zeros(part) <= zeros(parts[0])) {
            classes.extend([(first + stride, stride * 2), (first, stride * 2)]);
        }
    }
    None
}

/// The least `n` at which a recurrence with no negative step reaches `goal`, as true integers,
/// provided that it has not passed `most` by then.
pub fn first_reaching(chain: &[i128], goal: i128, most: i128) -> Option<u64> {
    chain[1..].iter().all(|&step| step >= 0).then_some(())?;
    // `None` is a value too large to compute.
    let at = |n: u64| {
        let (mut sum, mut binomial) = (chain[0], 1i128);
        for (&part, k) in chain[1..].iter().zip(0..) {
            binomial = binomial.checked_mul(i128::from(n) - k)? / (k + 1);
            sum = sum.checked_add(part.checked_mul(binomial)?)?;
        }
        Some(sum)
    };
    let (mut low, mut high) = (0, u64::MAX);
    while low < high {
        let middle = low + (high - low) / 2;
        match at(middle).is_none_or(|value| value >= goal) {
            true => high = middle,
            false => low = middle + 1,
        }
    }
    (goal..=most).contains(&at(low)?).then_some(low)
}
