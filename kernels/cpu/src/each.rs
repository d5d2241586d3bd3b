//! Small loops, written out.

/// `for $name in 0..$count`, for a constant of at most 4.
///
/// The compiler would unroll the loop too, but late. Until then the arrays that it indexes stay in memory, so checks of their
/// bounds survive; and a kernel with hundreds of such loops takes several times as long to compile.
macro_rules! each {
    ($name:ident < $count:ident, $body:block) => {
        const { assert!($count <= 4) };
        each!($name < $count, $body, 0 1 2 3);
    };
    ($name:ident < $count:ident, $body:block, $($value:literal)*) => {$(
        if const { $value < $count } {
            let $name: usize = $value;
            $body
        }
    )*};
}
