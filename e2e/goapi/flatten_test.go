package goapi

import (
	"go/token"
	"go/types"
	"strings"
)

// flatten returns a package's API as its users see it: an alias of a type in an
// internal package becomes a type of the package's own. apidiff knows other
// packages' types only by name. It would call each move behind an alias a
// break, and miss every later change to the type. Generic declarations are
// left as they are.
func flatten(from *types.Package) *types.Package {
	f := flattener{
		from: from, to: types.NewPackage(from.Path(), from.Name()),
		names: map[*types.Named]string{}, copies: map[*types.Named]*types.Named{},
	}
	var exported []types.Object
	for _, name := range from.Scope().Names() {
		object := from.Scope().Lookup(name)
		if !object.Exported() {
			continue
		}
		exported = append(exported, object)
		_, isType := object.(*types.TypeName)
		named, isNamed := types.Unalias(object.Type()).(*types.Named)
		// Of several names for one type, its own is preferred.
		if isType && isNamed && (f.names[named] == "" || named.Obj().Name() == name) {
			f.names[named] = name
		}
	}
	for _, object := range exported {
		f.to.Scope().Insert(f.object(object))
	}
	return f.to
}

type flattener struct {
	from, to *types.Package
	// names are those under which the package exports types.
	names  map[*types.Named]string
	copies map[*types.Named]*types.Named
}

func (f flattener) object(o types.Object) types.Object {
	name, typ := o.Name(), f.copy(o.Type())
	switch o := o.(type) {
	case *types.Const:
		return types.NewConst(token.NoPos, f.to, name, typ, o.Val())
	case *types.Var:
		return types.NewVar(token.NoPos, f.to, name, typ)
	case *types.Func:
		return types.NewFunc(token.NoPos, f.to, name, typ.(*types.Signature))
	}
	if named, ok := typ.(*types.Named); ok && named.Obj().Pkg() == f.to && named.Obj().Name() == name {
		return named.Obj()
	}
	return types.NewAlias(types.NewTypeName(token.NoPos, f.to, name, nil), typ).Obj()
}

func (f flattener) copy(typ types.Type) types.Type {
	switch t := types.Unalias(typ).(type) {
	case *types.Named:
		return f.named(t)
	case *types.Pointer:
		return types.NewPointer(f.copy(t.Elem()))
	case *types.Slice:
		return types.NewSlice(f.copy(t.Elem()))
	case *types.Array:
		return types.NewArray(f.copy(t.Elem()), t.Len())
	case *types.Map:
		return types.NewMap(f.copy(t.Key()), f.copy(t.Elem()))
	case *types.Chan:
		return types.NewChan(t.Dir(), f.copy(t.Elem()))
	case *types.Signature:
		return f.signature(t, nil)
	case *types.Struct:
		var fields []*types.Var
		for field := range t.Fields() {
			fields = append(fields, types.NewField(token.NoPos, f.to, field.Name(), f.copy(field.Type()), field.Embedded()))
		}
		return types.NewStruct(fields, nil)
	case *types.Interface:
		var methods []*types.Func
		for method := range t.Methods() {
			methods = append(methods, f.object(method).(*types.Func))
		}
		return types.NewInterfaceType(methods, nil).Complete()
	default:
		return t
	}
}

func (f flattener) named(t *types.Named) *types.Named {
	pkg := t.Obj().Pkg()
	ours := pkg == f.from || pkg != nil && strings.Contains(pkg.Path()+"/", "/internal/")
	if !ours || t.TypeParams().Len() > 0 {
		return t
	}
	if done := f.copies[t]; done != nil {
		return done
	}
	name, exported := f.names[t]
	if !exported {
		name = "hidden" + t.Obj().Name()
	}
	named := types.NewNamed(types.NewTypeName(token.NoPos, f.to, name, nil), nil, nil)
	f.copies[t] = named
	named.SetUnderlying(f.copy(t.Underlying()))
	for method := range t.Methods() {
		receiver := types.NewParam(token.NoPos, f.to, "", f.copy(method.Signature().Recv().Type()))
		named.AddMethod(types.NewFunc(token.NoPos, f.to, method.Name(), f.signature(method.Signature(), receiver)))
	}
	return named
}

func (f flattener) signature(s *types.Signature, receiver *types.Var) *types.Signature {
	if s.TypeParams().Len() > 0 {
		return s
	}
	return types.NewSignatureType(receiver, nil, nil, f.tuple(s.Params()), f.tuple(s.Results()), s.Variadic())
}

func (f flattener) tuple(t *types.Tuple) *types.Tuple {
	var list []*types.Var
	for v := range t.Variables() {
		list = append(list, types.NewParam(token.NoPos, f.to, v.Name(), f.copy(v.Type())))
	}
	return types.NewTuple(list...)
}
