use tare_text::{Delta, ReplyStream, Thinking};

fn stream(thinking: Thinking, stops: &[&str]) -> ReplyStream {
    ReplyStream::new(thinking, &stops.iter().map(|stop| stop.to_string()).collect::<Vec<_>>())
}

/// Checks the whole reply for every size of piece.
#[track_caller]
fn assert_reply(thinking: Thinking, stops: &[&str], output: &[u8], reasoning: &str, content: &str) {
    for size in 1..=output.len() {
        let (mut stream, mut whole) = (stream(thinking, stops), Delta::default());
        output.chunks(size).for_each(|piece| whole.append(&stream.push(piece)));
        whole.append(&stream.finish());
        assert_eq!((whole.reasoning.as_str(), whole.content.as_str()), (reasoning, content), "pieces of {size}");
    }
}

#[test]
fn a_character_in_three_tokens_comes_out_once() {
    let mut stream = stream(Thinking::Off, &[]);
    let pieces = [&[0xF0, 0x9F][..], &[0xA6], &[0x80]].map(|bytes| stream.push(bytes).content);
    assert_eq!(pieces, ["", "", "🦀"]);
    assert!(stream.finish().is_empty());
}

#[test]
fn broken_bytes_are_replaced_as_in_a_whole_text() {
    let bytes = b"a\xF0\x9Fb\xFF\xC3\xA9\x80\xE2\x82";
    assert_reply(Thinking::Off, &[], bytes, "", &String::from_utf8_lossy(bytes));
}

#[test]
fn a_stop_string_across_pieces_is_never_sent() {
    let mut stream = stream(Thinking::Off, &["END"]);
    assert_eq!(["ok E", "N", "D!"].map(|piece| stream.push(piece.as_bytes()).content), ["ok ", "", ""]);
    assert!(stream.stopped() && stream.finish().is_empty());
}

#[test]
fn half_a_stop_string_is_sent_when_the_output_ends() {
    let mut stream = stream(Thinking::Off, &["END"]);
    assert_eq!(["ok E", "N"].map(|piece| stream.push(piece.as_bytes()).content), ["ok ", ""]);
    assert_eq!(stream.finish().content, "EN");
    assert!(!stream.stopped());
}

#[test]
fn stop_strings_overlap_and_repeat() {
    assert_reply(Thinking::Off, &["aab"], b"xaaab", "", "xa");
    assert_reply(Thinking::Off, &["abcd", "bc", ""], b"xabcd", "", "xa");
    assert_reply(Thinking::Off, &["é!"], "éé?é!x".as_bytes(), "", "éé?");
    assert_reply(Thinking::Possible, &["\n"], b"<think>\na\nb\n</think>\n\nc\nd", "a\nb", "c");
}

#[test]
fn thinking_is_split_from_the_answer() {
    assert_reply(Thinking::Possible, &[], b"<think>\na < b\n\nso\n</think>\n\n  7\n", "a < b\n\nso", "  7\n");
    assert_reply(Thinking::Possible, &[], b"\n<think>\n\n</think>\n\n7", "", "7");
    assert_reply(Thinking::Possible, &[], b"<think>cut </thi", "cut </thi", "");
    assert_reply(Thinking::Open, &[], b"sum</think>7", "sum", "7");
}

#[test]
fn tags_elsewhere_are_content() {
    assert_reply(Thinking::Off, &[], b"<think>a</think>b", "", "<think>a</think>b");
    assert_reply(Thinking::Possible, &[], b" <thin ice <think>", "", " <thin ice <think>");
    assert_reply(Thinking::Possible, &[], b"<thi", "", "<thi");
}

#[test]
fn the_prompt_says_where_the_reply_starts() {
    assert_eq!(Thinking::after("assistant\n"), Thinking::Possible);
    assert_eq!(Thinking::after("assistant\n<think>\n"), Thinking::Open);
    assert_eq!(Thinking::after("assistant\n<think>\n\n</think>\n\n"), Thinking::Off);
}

#[test]
fn a_special_token_counts_towards_a_stop_string_and_is_never_shown() {
    for (stop, pieces, content, stops) in [
        ("<|s|>", ["a", "<|s|>", "b"], "a", true),
        ("\n<|s|>user", ["a\n", "<|s|>", "user!"], "a", true),
        ("\n<|s|>user", ["a\n", "<|s|>", "us!"], "a\nus!", false),
        ("<|s|>user", ["", "<|s|>", "user"], "", true),
        ("s", ["a", "<|s|>", "b"], "ab", false),
        ("ab", ["a", "<|s|>", "b"], "", true),
    ] {
        let (mut stream, mut whole) = (stream(Thinking::Possible, &[stop]), Delta::default());
        for piece in pieces {
            whole.append(&if piece == "<|s|>" {
                stream.push_added(piece, false)
            } else {
                stream.push(piece.as_bytes())
            });
        }
        whole.append(&stream.finish());
        assert_eq!((whole.content.as_str(), stream.stopped()), (content, stops), "{stop:?} in {pieces:?}");
    }
}

#[test]
fn where_the_tags_are_tokens_only_those_open_and_close_the_thinking() {
    for (pieces, reasoning, content) in [
        (["§<think>", "\na </think> b\n", "§</think>", "\n\nc"], "a </think> b", "c"),
        (["<think>", "a", "</think>", "c"], "", "<think>a</think>c"),
        (["\n", "§<think>", "§</think>", "§</think>"], "", "</think>"),
    ] {
        let mut stream = stream(Thinking::Possible, &[]);
        stream.expect_think_tokens();
        let mut whole = Delta::default();
        for piece in pieces {
            whole.append(&match piece.strip_prefix('§') {
                Some(token) => stream.push_added(token, true),
                None => stream.push(piece.as_bytes()),
            });
        }
        assert_eq!((whole.reasoning.as_str(), whole.content.as_str()), (reasoning, content));
    }
}
