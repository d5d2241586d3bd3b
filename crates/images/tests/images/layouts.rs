use tare_images::Size;

use crate::fixtures::{by_area, cases, in_tiles, pair, size};

#[test]
fn layouts_are_those_of_transformers() {
    for case in cases("layouts") {
        for (index, cutting) in [by_area(1 << 16, 1 << 24), by_area(4096, 1 << 16)].iter().enumerate() {
            let layout = cutting.layout(size(&case), usize::MAX);
            assert_eq!((layout.rows, layout.columns), pair(&case["areas"][index]), "{case}");
            assert_eq!((layout.tiles, layout.views()), (None, 1));
        }
        let layout = in_tiles(2048, 512).layout(size(&case), usize::MAX);
        assert_eq!((layout.rows, layout.columns, layout.tiles), (8, 8, Some(pair(&case["tiles"]))), "{case}");
    }
}

#[test]
fn a_cap_is_never_passed_and_changes_only_what_would_pass_it() {
    let areas = [by_area(1 << 16, 1 << 24), by_area(4096, 1 << 16), by_area(1 << 16, 1 << 16), by_area(0, 1024)];
    let sizes: Vec<Size> = cases("layouts").iter().map(size).collect();
    for cutting in areas.into_iter().chain([in_tiles(2048, 512), in_tiles(300, 128), in_tiles(5000, 512)]) {
        for &size in &sizes {
            let free = cutting.layout(size, usize::MAX);
            assert!(free.tokens() <= cutting.most_tokens(), "{cutting:?} {size}");
            for cap in (cutting.least_tokens()..300).chain([1024, 4096, free.tokens()]) {
                let layout = cutting.layout(size, cap);
                assert!((1..=cap).contains(&layout.tokens()), "{cutting:?} {size} {cap}");
                assert!(layout.rows * layout.columns <= cutting.most_view_tokens(cap));
                assert_eq!(layout == free, free.tokens() <= cap);
            }
        }
    }
}

#[test]
fn a_cap_acts_as_a_lower_limit_on_size() {
    let photo = Size { width: 4032, height: 3024 };
    assert_eq!(by_area(1 << 16, 1 << 24).layout(photo, 1024), by_area(1 << 16, 1 << 20).layout(photo, usize::MAX));
    for (cap, edge) in [(831, 1536), (639, 1024), (319, 512), (64, 512)] {
        assert_eq!(in_tiles(2048, 512).layout(photo, cap), in_tiles(edge, 512).layout(photo, usize::MAX));
    }
    assert_eq!(by_area(1 << 16, 1 << 24).most_tokens(), 16384);
    assert_eq!(in_tiles(2048, 512).most_tokens(), 17 * 64);
}
