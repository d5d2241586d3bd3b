//! Small loops, written out.

/// `for $name in 0..$count`, for a constant of at most 4, or of at most 8 or 16 where it says so.
///
/// The compiler would unroll the loop too, but late, or if it is long not at all. Until then the arrays that it indexes stay
/// in memory, so checks of their bounds survive; and a kernel with hundreds of such loops takes several times as long to compile.
macro_rules! unroll {
    ($name:ident < $count:ident, $body:block) => {
        const { assert!($count <= 4) };
        unroll!($name < $count, $body, 0 1 2 3);
    };
    ($name:ident < $count:ident <= 8, $body:block) => {
        const { assert!($count <= 8) };
        unroll!($name < $count, $body, 0 1 2 3 4 5 6 7);
    };
    ($name:ident < ($count:expr) <= 16, $body:block) => {
        const { assert!($count <= 16) };
        unroll!($name < $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    };
    ($name:ident < $count:expr, $body:block, $($value:literal)*) => {$(
        if const { $value < $count } {
            let $name: usize = $value;
            $body
        }
    )*};
}
