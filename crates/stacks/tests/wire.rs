//! The decoders against values that are built here byte by byte, and against damaged input.

use counterfoil_sim::{
    Rng,
    stacks::{Account, Block, clarity, contract, deployer, purchase},
};
use counterfoil_stacks::{
    Pushed, Value,
    wire::{
        c32,
        clarity::MAX_NESTING,
        transaction::{Payload, Transaction},
    },
};
use counterfoil_testkit::seeded;

fn counted(tag: u8, count: usize, body: &[u8]) -> Vec<u8> {
    [&[tag], &(count as u32).to_be_bytes()[..], body].concat()
}

/// Any value, and its bytes.
fn any_value(rng: &mut Rng, depth: u8) -> (Value, Vec<u8>) {
    let (number, account, text) = (
        rng.u128(..) >> rng.u8(..128),
        Account::numbered(rng.u64(..)),
        Vec::from_iter((0..rng.u8(..9)).map(|_| rng.u8(..))),
    );
    let tag = rng.u8(..15);
    match tag {
        0 => (Value::Int(!number as i128), [&[0], &(!number).to_be_bytes()[..]].concat()),
        1 => (Value::Uint(number), clarity::uint(number)),
        2 => (Value::Buffer(text.clone()), counted(tag, text.len(), &text)),
        3 | 4 => (Value::Bool(tag == 3), vec![tag]),
        5 => (Value::Principal(account.address()), clarity::principal(account, None)),
        6 => {
            (Value::Principal(format!("{}.a-b", account.address())), clarity::principal(account, Some("a-b")))
        }
        13 => (Value::Ascii(text.clone()), counted(tag, text.len(), &text)),
        14 => (Value::Utf8(text.clone()), counted(tag, text.len(), &text)),
        _ if tag == 9 || depth == 0 => (Value::None, vec![9]),
        11 => {
            let (items, bytes): (Vec<_>, Vec<_>) =
                (0..rng.u8(..4)).map(|_| any_value(rng, depth - 1)).unzip();
            (Value::List(items), counted(tag, bytes.len(), &bytes.concat()))
        }
        12 => {
            let [(a, a_bytes), (b, b_bytes)] = [(); 2].map(|()| any_value(rng, depth - 1));
            (
                Value::Tuple(vec![("a".into(), a), ("is-b?".into(), b)]),
                clarity::tuple(&[("a", a_bytes), ("is-b?", b_bytes)]),
            )
        }
        _ => {
            let (inner, bytes) = any_value(rng, depth - 1);
            let wrap = [Value::Ok, Value::Err, Value::Some][usize::from(tag - 7).min(2)];
            (wrap(inner.into()), [vec![tag], bytes].concat())
        }
    }
}

fn damaged(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.u8(1..4) {
        let place = rng.usize(..=bytes.len());
        let end = bytes.len().min(place + rng.usize(..5));
        let fill = [rng.u8(..), rng.u8(..16), 0xff, b'9'][rng.usize(..4)];
        let length = if rng.bool() { end - place } else { rng.usize(..5) };
        bytes.splice(place..end, vec![fill; length]);
    }
    bytes
}

#[test]
fn any_value_decodes_whole_and_no_part_of_it_does() {
    let mut rng = seeded();
    for _ in 0..5000 {
        let (value, bytes) = any_value(&mut rng, 5);
        assert_eq!(Value::decode(&bytes), Ok(value));
        assert!(Value::decode(&bytes[..rng.usize(..bytes.len())]).is_err());
        assert!(Value::decode(&[&bytes[..], &[3]].concat()).is_err());
    }
}

#[test]
fn nesting_and_false_lengths_are_refused() {
    let nested = |depth: usize| Value::decode(&[vec![10; depth], vec![9]].concat());
    assert!(nested(MAX_NESTING).is_ok() && nested(MAX_NESTING + 1).is_err() && nested(1 << 20).is_err());
    // Reserving room for these, 64 deep, would take terabytes.
    for tag in [2, 11, 12, 13, 14] {
        assert!(Value::decode(&counted(tag, u32::MAX as usize, &[]).repeat(64)).is_err());
    }
}

#[test]
fn addresses_keep_their_leading_zeros_and_their_checksum() {
    // The boot address, from the chain's own documentation.
    assert_eq!(c32::address(22, &[0; 20]).unwrap(), "SP000000000000000000002Q6VF78");
    let mut rng = seeded();
    for zeros in 0..=20 {
        let mut account = Account::numbered(rng.u64(..));
        account.0[..zeros].fill(0);
        let address = account.address();
        assert_eq!(c32::address(22, &account.0).as_ref(), Some(&address));
        assert_eq!(c32::parse_principal(&format!(" '{} ", address.to_lowercase())).as_ref(), Ok(&address));
        let mistyped =
            format!("{}{}", &address[..address.len() - 1], if address.ends_with('7') { '8' } else { '7' });
        assert!(c32::parse_principal(&mistyped).is_err());
    }
}

fn spender(hash_mode: u8, nonce: u64) -> Vec<u8> {
    let fields = [&[0][..], &[2; 33], &[1], &[2; 33], &[2], &[2; 65], &[3], &[2; 65]].concat();
    let proof = if hash_mode.is_multiple_of(2) {
        vec![0; 66]
    } else {
        [&4u32.to_be_bytes()[..], &fields, &[0, 2]].concat()
    };
    [&[hash_mode], &deployer().0[..], &nonce.to_be_bytes(), &180u64.to_be_bytes(), &proof].concat()
}

/// One post-condition of each kind, after their count.
fn post_conditions() -> Vec<u8> {
    let (address, amount) = ([&[22], &deployer().0[..]].concat(), 7u64.to_be_bytes());
    let asset = [&address[..], b"\x04cats\x04item"].concat();
    let conditions: [&[&[u8]]; 5] = [
        &[&[0, 1, 1], &amount],
        &[&[1, 2], &address, &asset, &[5], &amount],
        &[&[2, 3], &address, b"\x04cats", &asset, &clarity::uint(9), &[18]],
        &[&[3, 1, 3], &amount],
        &[&[4, 1, 50]],
    ];
    [5u32.to_be_bytes().to_vec(), conditions.concat().concat()].concat()
}

fn payloads() -> Vec<(Vec<u8>, Payload<'static>)> {
    let (to, recipient) = (clarity::principal(deployer(), None), deployer().address());
    let coinbase = |alt_recipient, is_original| Payload::Coinbase { alt_recipient, is_original };
    let deploy = |clarity_version| Payload::SmartContract { name: "cats", source: b"(ok)", clarity_version };
    let call = Payload::ContractCall { contract_id: contract("cats"), function_name: "pet", args: &[3, 9] };
    vec![
        (
            [&[0], &to[..], &5u64.to_be_bytes(), &[7; 34]].concat(),
            Payload::TokenTransfer { recipient: recipient.clone(), amount: 5, memo: [7; 34] },
        ),
        (b"\x01\x04cats\0\0\0\x04(ok)".to_vec(), deploy(None)),
        ([&[2, 22], &deployer().0[..], b"\x04cats\x03pet\0\0\0\x02\x03\x09"].concat(), call),
        ([&[3][..], &[0; 264]].concat(), Payload::PoisonMicroblock),
        ([&[4][..], &[0; 32]].concat(), coinbase(None, true)),
        ([&[5][..], &[0; 32], &to].concat(), coinbase(Some(recipient.clone()), false)),
        (b"\x06\x03\x04cats\0\0\0\x04(ok)".to_vec(), deploy(Some(3))),
        ([&[7][..], &[0; 96], &[1], &[0; 20]].concat(), Payload::TenureChange { cause: 1 }),
        ([&[8][..], &[0; 32], &[10], &to, &[0; 80]].concat(), coinbase(Some(recipient), false)),
    ]
}

fn sponsored(hash_mode: u8, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, 0, 0, 1, 5][..], &spender(hash_mode, 1), &spender(0, 2), &[3, 2], &post_conditions(), payload]
        .concat()
}

#[test]
fn w8_each_authorization_post_condition_and_payload_decodes() {
    for (hash_mode, (payload, expected)) in
        [0, 1, 2, 3, 5, 7].into_iter().flat_map(|mode| std::iter::repeat(mode).zip(payloads()))
    {
        let raw = sponsored(hash_mode, &payload);
        let tx = Transaction::decode(&raw).unwrap();
        let sponsor = tx.sponsor.unwrap();
        assert_eq!(
            (tx.payload, tx.origin.nonce, sponsor.nonce, sponsor.address),
            (expected, 1, 2, deployer().address())
        );
        assert!(tx.origin.address.starts_with(if hash_mode == 0 { "SP" } else { "SM" }));
        let conditions = tx
            .post_conditions
            .iter()
            .map(|condition| (condition.kind, condition.code_name().unwrap(), condition.amount));
        let expected = [
            ("stx", "sent_eq", Some(7)),
            ("ft", "sent_le", Some(7)),
            ("nft", "maybe_sent", None),
            ("staking", "sent_ge", Some(7)),
            ("pox", "will_perform", None),
        ];
        assert_eq!(Vec::from_iter(conditions), expected);
    }
}

#[test]
fn damaged_input_is_refused_or_read_and_never_panics() {
    let (mut rng, payloads, mut outcomes) = (seeded(), payloads(), [[0; 2]; 3]);
    let txs = vec![purchase(&mut rng, 1)];
    let body = Block::first(&mut rng, 1, txs).body().to_string();
    for round in 0..30_000 {
        let (value, tx) =
            (any_value(&mut rng, 4).1, sponsored(rng.u8(..4), &payloads[round % payloads.len()].0));
        outcomes[0][usize::from(Value::decode(&damaged(&mut rng, &value)).is_ok())] += 1;
        outcomes[1][usize::from(Transaction::decode(&damaged(&mut rng, &tx)).is_ok())] += 1;
        if round % 10 == 0 {
            outcomes[2][usize::from(Pushed::parse(&damaged(&mut rng, body.as_bytes())).is_ok())] += 1;
        }
    }
    assert!(
        outcomes.as_flattened().iter().all(|count| *count > 0),
        "the damage reaches both outcomes: {outcomes:?}"
    );
}
