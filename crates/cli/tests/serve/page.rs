//! What the page asks of the server. `tests/clients/test_page.py` has the page itself.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::server::{CHAT, Server, chat, joined};

#[test]
fn markdown_comes_as_tags_and_text_and_markup_stays_text() {
    let server = Server::start(&["scripted"]);
    for (text, pieces) in [
        ("a *b*", json!([["p"], "a ", ["em"], "b", null, null])),
        ("```rust\n<i>\n", json!([["pre"], "<i>\n", null])),
        ("3. x", json!([["ol", "3"], ["li"], "x", null, null])),
        ("a <b>", json!([["p"], "a ", "<b>", null])),
        ("![a](b)", json!([["p"], ["a", "b"], "a", null, null])),
        (
            "|a|\n|-:|\n|1|",
            json!([
                ["table"],
                ["tr"],
                ["th", "right"],
                "a",
                null,
                null,
                ["tr"],
                ["td", "right"],
                "1",
                null,
                null,
                null
            ]),
        ),
    ] {
        assert_eq!(server.ask("/markdown", &json!({"text": text})), pieces, "{text}");
    }
    assert_eq!(server.post("/markdown", &json!({"text": "a".repeat(65_537)})).error(400)["param"], "text");
    assert_eq!(server.log().matches("/markdown").count(), 1);
}

/// A reply as it is drawn, with each element as `‹tag detail:…›`.
fn drawn(server: &Server, text: &str) -> String {
    let pieces = server.ask("/markdown", &json!({"text": text}));
    let spelled = |piece: &Value| match piece {
        Value::String(text) => text.clone(),
        Value::Array(tag) => format!("‹{}:", Vec::from_iter(tag.iter().filter_map(Value::as_str)).join(" ").trim()),
        _ => "›".into(),
    };
    pieces.as_array().unwrap().iter().map(spelled).collect()
}

#[test]
fn sums_paths_and_code_in_prose_read_as_they_were_written() {
    let server = Server::start(&["scripted"]);
    for text in [
        "2*3*4 = 24",
        "a*b + c*d",
        "(a+b)*(c+d)*(e+f)",
        "长*宽*高",
        "2**3 + 4**2, 2***3***4",
        "f(*args, n*2)",
        "src/*.rs,lib/*.rs",
        "*.c,*.h",
        "\"*.py\" or \"*.js\"",
        "skip **/node_modules/** here",
        "COUNT(*), MAX(*)",
        "match .*a.* here",
        "__init__ and __name__",
        "a_b_c, FIND_IN_SET()",
        r"$x^* + y^*$ and \sum_{i} a_{j} \hat{x}_{k} + b_{k}",
        r"\(x\) \[y\] \{z\} $\$0.60$",
        r"C:\*.txt, C:\_build, \\host\share, a\.b",
        r"\* first",
        "&lt; &amp; &#65; ?a=1&copy;",
        "(~50) (~45), ~5~, 5~7U × 100~200倍",
        "handlers[i](event)",
        "[bad](javascript:alert(1))",
        "[a](https://example.test \"its title\")",
        "Vec<std::string>, <me@example.test>",
        ">= 5",
        ">>> print(1)",
        "x\n=",
        "#",
        "-",
        "*",
        ">",
    ] {
        assert_eq!(drawn(&server, text), format!("‹p:{text}›"));
    }
}

#[test]
fn what_the_parser_passes_over_is_shown() {
    let server = Server::start(&["scripted"]);
    for (text, expected) in [
        ("see [1]\n\n[1]: https://example.test", "‹p:see [1]›[1]: https://example.test"),
        ("[note]: important\n\nnext", "[note]: important‹p:next›"),
        ("|a|\n|-|\n|1|2|3|", "‹table:‹tr:‹th:a››‹tr:‹td:1›‹td:2|3›››"),
        ("make \\\nall", "‹p:make \\‹br:›all›"),
        ("```rm -r build\nx\n```", "‹p:rm -r build›‹pre:x\n›"),
        ("1995. a\n2001. b\n1997. c", "‹ol 1995:‹li:a›‹li 2001.:b›‹li:c››"),
        ("1) a", "‹ol 1:‹li 1):a››"),
        ("12\n+ 30", "‹p:12›‹ul:‹li +:30››"),
    ] {
        assert_eq!(drawn(&server, text), expected);
    }
}

#[test]
fn what_is_plainly_markup_is_still_drawn() {
    let server = Server::start(&["scripted"]);
    for (text, expected) in [
        ("*a*, _b_ (**c**) ***d*** ~~e~~", "‹p:‹em:a›, ‹em:b› (‹strong:c›) ‹em:‹strong:d›› ‹del:e››"),
        ("这是**重点**内容", "‹p:这是‹strong:重点›内容›"),
        ("**$5** or **.env**, **A**pple", "‹p:‹strong:$5› or ‹strong:.env›, ‹strong:A›pple›"),
        ("**2*3*4** and `a*b*c`", "‹p:‹strong:2*3*4› and ‹code:a*b*c››"),
        ("\"*so*\" *(aside)*", "‹p:\"‹em:so›\" ‹em:(aside)››"),
        ("# A\nB\n---\n> c\n> d", "‹h3:A›‹h4:B›‹blockquote:‹p:c‹br:›d››"),
        ("- [x] a\n  1. b\n  2. c\n- d", "‹ul:‹li:☑ a‹ol 1:‹li:b›‹li:c›››‹li:d››"),
        ("1. a\n\n   ```sh\n   &lt; \\*\n   ```\n2. b", "‹ol 1:‹li:‹p:a›‹pre:&lt; \\*\n››‹li:‹p:b›››"),
        ("[a](https://b.test) <http://c.test>", "‹p:‹a https://b.test:a› ‹a http://c.test:http://c.test››"),
        ("|a|b|\n|-|-|\n|x\\|y|\n|`\\|`|2|", "‹table:‹tr:‹th:a›‹th:b››‹tr:‹td:x|y›‹td:››‹tr:‹td:‹code:|››‹td:2›››"),
    ] {
        assert_eq!(drawn(&server, text), expected);
    }
}

#[test]
fn what_is_nested_too_deep_is_shown_as_written() {
    let server = Server::start(&["scripted"]);
    let quotes = format!("{}‹p:{}a›{}", "‹blockquote:".repeat(32), "> ".repeat(30_000 - 32), "›".repeat(32));
    assert_eq!(drawn(&server, &format!("{}a", "> ".repeat(30_000))), quotes);
    let stars = "*".repeat(30_000);
    assert_eq!(drawn(&server, &format!("{stars}a{stars}")).matches('‹').count(), 32);
}

#[test]
fn no_mix_of_marks_loses_or_repeats_a_word() {
    let server = Server::start(&["scripted"]);
    let marks = [
        "*",
        "**",
        "_",
        "~~",
        "`",
        "\\",
        "[",
        "]",
        "](",
        ")",
        "]: ",
        "![",
        "<",
        ">",
        "&",
        ";",
        "|",
        " ",
        "\t",
        "\n",
        "\r\n",
        "\n\n",
        "\n> ",
        "\n- ",
        "\n1. ",
        "\n# ",
        "\n    ",
        "\n```\n",
        "\n|-|-|\n",
        "\n---\n",
        "http://",
        "\"",
    ];
    let mut random = StdRng::seed_from_u64(28);
    for _ in 0..1000 {
        let mut text = String::new();
        let words = ["Ж", "語", "ß", "Ω", "ก", "é", "한", "🦀"];
        for word in words {
            for _ in 0..random.random_range(0..4) {
                text += marks.choose(&mut random).unwrap();
            }
            text += word;
        }
        let shown = drawn(&server, &text);
        assert_eq!(shown.matches('‹').count(), shown.matches('›').count(), "{text:?} gave {shown:?}");
        // A link shows its address in its element too.
        let most = if shown.contains("‹a") { 2 } else { 1 };
        let is_whole = words.iter().all(|word| (1..=most).contains(&shown.matches(word).count()));
        assert!(is_whole, "{text:?} gave {shown:?}");
    }
}

#[test]
fn a_stream_reports_the_prompts_progress_only_if_asked() {
    let server = Server::start(&["scripted", "--chunk", "16"]);
    let messages = json!([{"role": "user", "content": "#".repeat(100)}]);
    let request =
        |asks| chat(json!({"messages": messages, "return_progress": asks, "stream_options": {"include_usage": true}}));
    let chunks = server.stream(CHAT, &request(true));
    let reports = Vec::from_iter(chunks.iter().map_while(|chunk| chunk.get("prompt_progress")));
    let total = &chunks.last().unwrap()["usage"]["prompt_tokens"];
    assert!(reports.iter().all(|report| &report["total"] == total && report["cache"] == 0), "{reports:?}");
    assert_eq!([&reports[0]["processed"], &reports[1]["processed"]], [0, 16]);
    assert_eq!(joined(&chunks, "/delta/content"), "7🦀");
    assert!(server.stream(CHAT, &request(false)).iter().all(|chunk| chunk.get("prompt_progress").is_none()));
}

#[test]
fn each_model_says_whether_it_chats_and_thinks() {
    let plain = tare_tests::copy_of("scripted");
    std::fs::write(plain.path().join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    let server = Server::start(&["scripted", plain.path().to_str().unwrap(), "embedding"]);
    let models = server.get("/v1/memory").json()["models"].take();
    let column = |key: &str| Value::from_iter(models.as_array().unwrap().iter().map(|model| model[key].clone()));
    assert_eq!(column("chats"), json!([true, true, false]));
    assert_eq!([&column("thinks")[0], &column("thinks")[1]], [true, false]);
}

#[test]
fn each_chunk_has_the_usage_so_far_only_if_asked() {
    let server = Server::start(&["scripted"]);
    let written_so_far = |asks: bool| {
        let options = json!({"include_usage": true, "continuous_usage_stats": asks});
        let chunks = server.stream(CHAT, &chat(json!({"stream_options": options})));
        let crab = chunks.iter().find(|chunk| chunk["choices"][0]["delta"]["content"] == "🦀").unwrap();
        crab["usage"]["completion_tokens"].clone()
    };
    // `<think>`, `sum`, `</think>`, `7`, and the crab's four bytes.
    assert_eq!(written_so_far(true), 8);
    assert_eq!(written_so_far(false), Value::Null);
}
