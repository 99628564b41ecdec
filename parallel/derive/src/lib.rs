//! `#[derive(Module, DeepCopy)]`. Use them through `shardwise` or `shardwise-parallel`, which document
//! them.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Field, Fields, LitStr, Result, parse_quote};

/// Implements `Module` for a struct or an enum by visiting each field under its name.
///
/// | on a field | meaning |
/// |---|---|
/// | `#[module(skip)]` | it holds no parameters |
/// | `#[module(rename = "name")]` | its name in paths |
/// | `#[module(flatten)]` | it adds nothing to paths, like the only field of a tuple or variant |
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = syn::parse_macro_input!(input as DeriveInput);
    module(&input).unwrap_or_else(Error::into_compile_error).into()
}

/// Implements `DeepCopy` for a module by copying each field. One that is marked `#[module(skip)]`
/// is cloned.
#[proc_macro_derive(DeepCopy, attributes(module))]
pub fn derive_deep_copy(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = syn::parse_macro_input!(input as DeriveInput);
    deep_copy(&input).unwrap_or_else(Error::into_compile_error).into()
}

/// The constructor and the fields of a struct, or of each variant of an enum.
fn shapes(input: &DeriveInput) -> Result<Vec<(TokenStream, &Fields)>> {
    Ok(match &input.data {
        Data::Struct(data) => vec![(quote!(Self), &data.fields)],
        Data::Enum(data) => {
            let variants = data.variants.iter().map(|variant| (&variant.ident, &variant.fields));
            variants.map(|(name, fields)| (quote!(Self::#name), fields)).collect()
        }
        Data::Union(_) => return Err(Error::new(input.span(), "a union can't be a Module")),
    })
}

fn module(input: &DeriveInput) -> Result<TokenStream> {
    let (library, mut arms, mut generics) = (library()?, Vec::new(), input.generics.clone());
    for (constructor, fields) in shapes(input)? {
        let (mut bindings, mut visits) = (Vec::new(), Vec::new());
        for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
            let (binding, ty) = (format_ident!("field_{index}"), &field.ty);
            visits.push(match Role::of(field, index, fields.len())? {
                Role::Skipped => continue,
                Role::Flat => {
                    quote_spanned!(ty.span()=> #library::Module::visit(#binding, visitor))
                }
                Role::Named(name) => quote_spanned!(ty.span()=> visitor.child(#name, #binding)),
            });
            bindings.push(quote!(#member: ref #binding));
            if input.generics.type_params().next().is_some() {
                generics.make_where_clause().predicates.push(parse_quote!(#ty: #library::Module));
            }
        }
        arms.push(quote!(#constructor { #(#bindings,)* .. } => { #(#visits;)* }));
    }

    let (name, (parameters, arguments, bounds)) = (&input.ident, generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #parameters #library::Module for #name #arguments #bounds {
            fn visit(&self, visitor: &mut #library::Visitor) {
                match *self { #(#arms)* }
            }
        }
    })
}

fn deep_copy(input: &DeriveInput) -> Result<TokenStream> {
    let (library, mut arms, mut generics) = (library()?, Vec::new(), input.generics.clone());
    for (constructor, fields) in shapes(input)? {
        let (mut bindings, mut copies) = (Vec::new(), Vec::new());
        for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
            let (binding, ty) = (format_ident!("field_{index}"), &field.ty);
            let (bound, call) = match Role::of(field, index, fields.len())? {
                Role::Skipped => (quote!(::core::clone::Clone), quote!(clone(#binding))),
                _ => (quote!(#library::DeepCopy), quote!(copy_with(#binding, copier)?)),
            };
            bindings.push(quote!(#member: ref #binding));
            copies.push(quote!(#member: <#ty as #bound>::#call));
            if input.generics.type_params().next().is_some() {
                generics.make_where_clause().predicates.push(parse_quote!(#ty: #bound));
            }
        }
        arms.push(quote!(#constructor { #(#bindings,)* } => #constructor { #(#copies,)* },));
    }

    let (name, (parameters, arguments, bounds)) = (&input.ident, generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #parameters #library::DeepCopy for #name #arguments #bounds {
            fn copy_with(&self, copier: &mut #library::Copier) -> #library::Result<Self> {
                ::core::result::Result::Ok(match *self { #(#arms)* })
            }
        }
    })
}

enum Role {
    Skipped,
    Flat,
    Named(String),
}

impl Role {
    fn of(field: &Field, index: usize, fields: usize) -> Result<Self> {
        let mut role = match &field.ident {
            Some(name) => Role::Named(name.unraw().to_string()),
            None if fields == 1 => Role::Flat,
            None => Role::Named(index.to_string()),
        };
        for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("module"))
        {
            attribute.parse_nested_meta(|meta| {
                role = match meta.path.get_ident().map(ToString::to_string).as_deref() {
                    Some("skip") => Role::Skipped,
                    Some("flatten") => Role::Flat,
                    Some("rename") => Role::Named(meta.value()?.parse::<LitStr>()?.value()),
                    _ => return Err(meta.error("expected skip, flatten or rename = \"name\"")),
                };
                Ok(())
            })?;
        }
        Ok(role)
    }
}

/// The path of the crate that has the trait, under the name that the user's manifest gives it.
fn library() -> Result<TokenStream> {
    let find = |package: &str| match crate_name(package).ok()? {
        // A package's examples and doctests count as the package itself, but `crate` is not it.
        FoundCrate::Itself => Some(package.replace('-', "_")),
        FoundCrate::Name(name) => Some(name),
    };
    let name = find("shardwise").or_else(|| find("shardwise-parallel")).ok_or_else(|| {
        Error::new(Span::call_site(), "add shardwise or shardwise-parallel to Cargo.toml")
    })?;
    let name = format_ident!("{name}");
    Ok(quote!(::#name))
}
